#pragma once

#include <memory>

#include "device/backend.hpp"

namespace repliq::detail {

std::shared_ptr<Backend> make_host_backend(int devices);

}  // namespace repliq::detail
