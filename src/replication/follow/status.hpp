#pragma once

#include <repliq/serving.hpp>

#include "core/wire.hpp"

namespace repliq::detail {

Message write_status(const ServerStatus& status);
/// Throws unless it follows the schema.
ServerStatus read_status(const Message& message);

}  // namespace repliq::detail
