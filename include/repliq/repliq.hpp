#pragma once

#include <repliq/array.hpp>
#include <repliq/checkpoint.hpp>
#include <repliq/context.hpp>
#include <repliq/device.hpp>
#include <repliq/device_local.hpp>
#include <repliq/device_local_array.hpp>
#include <repliq/dtype.hpp>
#include <repliq/error.hpp>
#include <repliq/memory.hpp>
#include <repliq/options.hpp>
#include <repliq/report.hpp>
#include <repliq/shape.hpp>
#include <repliq/snapshot.hpp>
#include <repliq/store.hpp>
#include <repliq/transaction.hpp>
