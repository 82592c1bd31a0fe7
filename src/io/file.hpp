#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include <sys/stat.h>

#include "core/fail.hpp"
#include "core/unique_handle.hpp"
#include "store/origin.hpp"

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

/// A regular file, open for reading from any thread.
class InputFile final : public Origin {
 public:
  explicit InputFile(Path path);

  const Path& path() const noexcept { return path_; }
  std::uint64_t size() const noexcept { return static_cast<std::uint64_t>(status_.st_size); }
  /// Fills `out`, or throws. Unlike a mapping, this survives a file that shrinks meanwhile.
  void read(std::uint64_t offset, Bytes out) const override;
  std::string read_text(std::uint64_t offset, std::size_t bytes) const;
  /// Spares a descriptor. Each read then opens the file, and throws if it has been replaced.
  void close_between_reads() noexcept { descriptor_ = Descriptor(); }

 private:
  Descriptor open_file(struct stat& status) const;

  Path path_;
  struct stat status_ {};
  Descriptor descriptor_;
};

/// A file that is written without a name where the file system allows, so that a kill leaves
/// nothing. It then waits under a hidden name, and takes its real one in a single step or is
/// removed.
class StagedFile {
 public:
  explicit StagedFile(Path path);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  const Path& path() const noexcept { return path_; }
  void write(std::span<const std::byte> bytes);
  /// Puts what was written on the disk.
  void finish();
  void publish();

 private:
  void flush();
  void write_through(std::span<const std::byte> bytes);

  Path path_;
  Path temporary_;
  bool nameless_ = false;
  Descriptor descriptor_;
  std::string buffer_;
  std::uint64_t written_ = 0;
};

/// Makes the renames and removals in the folder of `path` survive a power cut.
void sync_folder_of(const Path& path);

}  // namespace repliq::detail
