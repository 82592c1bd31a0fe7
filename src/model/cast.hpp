#pragma once

#include <algorithm>
#include <ranges>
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

/// Whether an entry of `keep_dtype` is the array's name, or what comes before a dot in it.
inline bool covers(std::string_view kept, std::string_view name) {
  return name.starts_with(kept) && (name.size() == kept.size() || name[kept.size()] == '.');
}

/// `arrays` are all those in the commit.
void require_kept_arrays(const CommitOptions& options, const std::ranges::range auto& arrays,
                         auto name_of) {
  for (const std::string& kept : options.keep_dtype) {
    const auto is_covered = [&](std::string_view name) { return covers(kept, name); };
    if (std::ranges::none_of(arrays, is_covered, name_of))
      fail(ErrorCode::not_found, "keep_dtype names array {}, which is not in the commit",
           quote(kept));
  }
}

/// For an array of dtype `given`, under all its tied `names`.
inline DType stored_dtype(const CommitOptions& options, std::span<const std::string> names,
                          DType given) {
  const bool is_kept =
      std::ranges::find_first_of(options.keep_dtype, names, covers) != options.keep_dtype.end();
  return options.dtype && is_castable(given) && !is_kept ? *options.dtype : given;
}

}  // namespace repliq::detail
