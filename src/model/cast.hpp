#pragma once

#include <algorithm>
#include <span>
#include <string>

#include <repliq/transaction.hpp>

#include "core/fail.hpp"
#include "memory/cast.hpp"

// Which dtype an array gets as it is committed.
namespace repliq::detail {

inline void require_castable(const CommitOptions& options) {
  if (options.dtype && !is_castable(*options.dtype))
    reject("cannot commit as {}: only F16, BF16, F32 and F64 are cast to",
           to_string(*options.dtype));
}

[[noreturn]] inline void fail_to_keep_dtype(const std::string& name) {
  fail(ErrorCode::not_found, "keep_dtype names array {}, which is not in the commit", quote(name));
}

/// For an array of dtype `given`, under all its tied `names`.
inline DType stored_dtype(const CommitOptions& options, std::span<const std::string> names,
                          DType given) {
  const bool is_kept = std::ranges::find_first_of(names, options.keep_dtype) != names.end();
  return options.dtype && is_castable(given) && !is_kept ? *options.dtype : given;
}

}  // namespace repliq::detail
