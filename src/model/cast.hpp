#pragma once

#include <algorithm>
#include <span>
#include <string>

#include <repliq/transaction.hpp>

#include "core/fail.hpp"

// Which dtype an array gets as it is committed.
namespace repliq::detail {

inline bool is_castable(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 || dtype == DType::f32 || dtype == DType::f64;
}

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

/// PyTorch narrows a double by way of a float, and so rounds twice. Other casts go straight.
inline DType first_cast_step(DType from, DType to) { return from == DType::f64 ? DType::f32 : to; }

}  // namespace repliq::detail
