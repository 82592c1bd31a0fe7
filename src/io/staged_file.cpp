#include "io/staged_file.hpp"

#include <cerrno>
#include <chrono>
#include <utility>

#include <fcntl.h>
#include <unistd.h>

#include "core/random.hpp"
#include "core/units.hpp"

namespace repliq::detail {
namespace {

constexpr std::size_t buffer_bytes = mib;
constexpr std::string_view temporary_prefix = ".repliq-";
constexpr std::string_view temporary_suffix = ".tmp";

std::string link_to(const Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.get()); }

}  // namespace

StagedFile::StagedFile(Path path, bool is_private) : path_(std::move(path)) {
  const mode_t mode = is_private ? 0600 : 0666;
  descriptor_ = Descriptor(open(folder_of(path_).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode));
  if (descriptor_ && access(link_to(descriptor_).c_str(), F_OK) == 0) return;
  temporary_ = temporary_beside(path_, unique_number());
  descriptor_ = Descriptor(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!descriptor_) fail_file(path_, "cannot write it: {}", system_error_text());
}

StagedFile::~StagedFile() {
  if (!temporary_.empty()) unlink(temporary_.c_str());
}

void StagedFile::write(std::span<const std::byte> bytes) {
  if (buffer_.size() + bytes.size() > buffer_bytes) flush();
  if (bytes.size() >= buffer_bytes) return write_through(bytes);
  buffer_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

void StagedFile::flush() {
  write_through(std::as_bytes(std::span(buffer_)));
  buffer_.clear();
}

void StagedFile::write_through(std::span<const std::byte> bytes) {
  const auto start = static_cast<off_t>(written_);
  while (!bytes.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(::write(descriptor_.get(), bytes.data(), bytes.size()));
    if (put < 0) fail_file(path_, "cannot write it: {}", system_error_text());
    bytes = bytes.subspan(put);
    written_ += put;
  }
  // Starts the disk on this part now, so that the last fsync is short. Only a hint.
  sync_file_range(descriptor_.get(), start, 0, SYNC_FILE_RANGE_WRITE);
}

void StagedFile::finish() {
  flush();
  if (fsync(descriptor_.get()) != 0) fail_file(path_, "cannot write it: {}", system_error_text());
  buffer_.shrink_to_fit();
  if (temporary_.empty()) grant_ = ask_for_descriptor();
  if (!grant_) take_temporary_name();
}

void StagedFile::take_temporary_name() {
  if (temporary_.empty()) {
    temporary_ = temporary_beside(path_, unique_number());
    if (linkat(AT_FDCWD, link_to(descriptor_).c_str(), AT_FDCWD, temporary_.c_str(),
               AT_SYMLINK_FOLLOW) != 0) {
      fail_file(path_, "cannot write it: {}", system_error_text());
    }
  }
  descriptor_ = Descriptor();
  grant_.reset();
}

void StagedFile::restrict_to(const Permissions& permissions) const {
  permissions.apply_to(descriptor_ ? Path(link_to(descriptor_)) : temporary_);
}

void StagedFile::publish(const Path& path) {
  take_temporary_name();
  if (rename(temporary_.c_str(), path.c_str()) != 0) {
    fail_file(path, "cannot replace it: {}", system_error_text());
  }
  temporary_.clear();
}

Path temporary_beside(const Path& path, std::uint64_t serial) {
  return path.parent_path() /
         fmt::format("{}{:016x}{}", temporary_prefix, serial, temporary_suffix);
}

void remove_abandoned_files(const Path& path) {
  namespace fs = std::filesystem;
  const auto long_ago = fs::file_time_type::clock::now() - std::chrono::days(1);
  std::error_code error;
  for (fs::directory_iterator entry(folder_of(path), error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with(temporary_prefix) || !name.ends_with(temporary_suffix)) continue;
    if (entry->last_write_time(error) < long_ago && !error) fs::remove(*entry, error);
  }
}

void sync_folder_of(const Path& path) {
  const Path folder = folder_of(path);
  const Descriptor descriptor(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some file systems cannot sync a folder, and say so with EINVAL.
  if (descriptor && fsync(descriptor.get()) != 0 && errno != EINVAL) {
    fail_file(folder, "cannot sync it: {}", system_error_text());
  }
}

}  // namespace repliq::detail
