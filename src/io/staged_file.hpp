#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "io/file.hpp"
#include "io/permissions.hpp"

namespace repliq::detail {

/// A file that takes its name in a single step once it is complete, or leaves no trace.
///
/// Until then it has no name at all, so that a kill leaves nothing behind. Where the file system
/// cannot do that, or descriptors are scarce, it has a temporary one.
class StagedFile {
 public:
  /// `path` gives the folder, and the name for errors. Only its owner can open a private file.
  StagedFile(Path path, bool is_private);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  void write(std::span<const std::byte> bytes);
  /// Puts what was written on the disk.
  void finish();
  void restrict_to(const Permissions& permissions) const;
  /// Takes the name `path`, in the same folder, from whichever file has it.
  void publish(const Path& path);

 private:
  void flush();
  void write_through(std::span<const std::byte> bytes);
  void take_temporary_name();

  Path path_;
  /// Empty while the file has no name, and once it has its real one.
  Path temporary_;
  Descriptor descriptor_;
  DescriptorGrant grant_;
  std::string buffer_;
  std::uint64_t written_ = 0;
};

/// A hidden name beside `path`, of the kind that remove_abandoned_files knows.
Path temporary_beside(const Path& path, std::uint64_t serial);

/// Removes the temporary files that killed saves left beside `path` over a day ago.
void remove_abandoned_files(const Path& path);

/// Makes the renames and removals in the folder of `path` survive a power cut.
void sync_folder_of(const Path& path);

}  // namespace repliq::detail
