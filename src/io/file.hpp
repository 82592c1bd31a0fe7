#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <sys/stat.h>

#include "core/fail.hpp"
#include "core/unique_handle.hpp"
#include "io/descriptor_budget.hpp"
#include "io/read_race.hpp"
#include "model/origin.hpp"

namespace repliq::detail {

using Path = std::filesystem::path;

/// Throws a file error that starts with the path.
template <class... Args>
[[noreturn]] void fail_file(const Path& path, fmt::format_string<Args...> format, Args&&... args) {
  fail(ErrorCode::file, "{}: {}", quote(path.native()),
       fmt::format(format, std::forward<Args>(args)...));
}

/// Throws if `start`, the start of a file, is what Git leaves in place of a large one.
inline void reject_lfs_pointer(const Path& path, std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    fail_file(path, "it is a Git LFS pointer, not the real file; run `git lfs pull`");
  }
}

inline Path folder_of(const Path& path) {
  return path.has_parent_path() ? path.parent_path() : ".";
}

/// Whether the name is taken. True for a broken link too, so that opening it gives the error.
bool is_listed(const Path& path);

/// A regular file, open for reading from any thread. While it is open, it keeps its contents even
/// if a save takes its name away.
class InputFile final : public Origin {
 public:
  /// Its size, and the seconds and nanoseconds of its last change.
  using Stamp = std::array<std::int64_t, 3>;

  explicit InputFile(Path path);

  const Path& path() const noexcept { return path_; }
  std::uint64_t size() const noexcept { return static_cast<std::uint64_t>(status_.st_size); }
  Stamp stamp() const noexcept {
    return {status_.st_size, status_.st_mtim.tv_sec, status_.st_mtim.tv_nsec};
  }
  /// Fills `out`, or throws, as it does once the file has been written to. A mapping would give a
  /// mix of versions then, or a crash.
  void read(std::uint64_t offset, Bytes out) const override;
  std::string read_text(std::uint64_t offset, std::size_t bytes) const;
  /// Whether the path now leads to another file, or to none.
  bool was_replaced() const;
  /// Takes a shared lock on the byte at `position`, which lasts until the file is closed, and says
  /// whether it could.
  bool mark(std::uint64_t position) const noexcept;
  /// Whether someone else who has this file open holds that very lock.
  bool has_mark(std::uint64_t position) const noexcept;
  /// For a file of which other nodes read the bytes that follow each read.
  void forgo_readahead() const noexcept;
  /// Closes the file if descriptors are scarce. Each read then opens it, and throws if it has been
  /// replaced.
  void spare_descriptor();

 private:
  Descriptor open_file(struct stat& status) const;
  void read_the_faster_way(int file, std::uint64_t offset, Bytes out) const;
  void read_buffered(int file, std::uint64_t offset, Bytes out) const;

  Path path_;
  struct stat status_ {};
  Descriptor descriptor_;
  DescriptorGrant grant_;
  std::unique_ptr<ReadRace> race_ = std::make_unique<ReadRace>();
};

}  // namespace repliq::detail
