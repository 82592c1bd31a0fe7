#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "memory/batch_copy.hpp"
#include "model/commit_digests.hpp"
#include "model/packer.hpp"

namespace repliq::detail {

/// Copies the values of one call into a packer's packs. Those on a GPU are collected, so that one
/// launch on `stream` serves half a bucket of them. Without finish, the last are never copied.
///
/// The values of a working copy go to host memory. It fills its device already, and is the only
/// copy there that most programs read.
class Intake {
 public:
  Intake(Packer& packer, Stream stream)
      : packer_(packer), local_(packer.local()), stream_(stream) {}

  const Revision& copy_in(std::string_view name, const Array& value) {
    return copy_in(name, value, ArrayAccess::is_of_working_copy(value));
  }
  const Revision& copy_in(std::string_view name, const Array& value, bool on_host);
  /// Into host memory, as `dtype`. Unless that is the value's own, both must be castable.
  const Revision& cast_in(std::string_view name, const Array& value, DType dtype);
  void finish();

 private:
  void cast_on_host(const Revision& revision, const Array& value) const;
  void cast_on_gpu(Packer::Line& line, const Revision& revision, const Array& value);
  void flush_if_full(Packer::Line& line);
  void copy_on_host(const Revision& revision, const Array& value) const;
  /// `value` has the revision's bytes from the `first` on.
  void collect(Packer::Line& line, const Revision& revision, const Array& value,
               std::size_t first = 0);

  Packer& packer_;
  LocalState& local_;
  Stream stream_;
  /// The copies that are still to be launched, and the line that they are all for.
  std::optional<BatchCopy> batch_;
  const Packer::Line* line_ = nullptr;
  std::vector<DigestSource> digests_;
};

}  // namespace repliq::detail
