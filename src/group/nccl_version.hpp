#pragma once

#include <repliq/export.hpp>

namespace repliq::detail {

/// Such as 22803, or 0 in a build without NCCL. Exported for the command.
REPLIQ_API int nccl_version();

}  // namespace repliq::detail
