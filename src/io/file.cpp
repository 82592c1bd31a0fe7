#include "io/file.hpp"

#include <cerrno>
#include <random>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/units.hpp"

namespace repliq::detail {
namespace {

constexpr std::size_t buffer_bytes = mib;

Path folder_of(const Path& path) { return path.has_parent_path() ? path.parent_path() : "."; }

std::string link_to(const Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.get()); }

}  // namespace

InputFile::InputFile(Path path) : path_(std::move(path)), descriptor_(open_file(status_)) {}

Descriptor InputFile::open_file(struct stat& status) const {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  Descriptor file(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file || fstat(file.get(), &status) != 0) {
    fail_file(path_, "cannot open it: {}", system_error_text());
  }
  if (!S_ISREG(status.st_mode)) fail_file(path_, "it is not a regular file");
  return file;
}

void InputFile::read(std::uint64_t offset, Bytes out) const {
  struct stat now = status_;
  const Descriptor reopened = descriptor_ ? Descriptor() : open_file(now);
  if (now.st_ino != status_.st_ino || now.st_mtim.tv_sec != status_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != status_.st_mtim.tv_nsec) {
    fail_file(path_, "it was changed while being read");
  }
  const int file = descriptor_ ? descriptor_.get() : reopened.get();
  while (!out.empty()) {
    const ssize_t got =
        TEMP_FAILURE_RETRY(pread(file, out.data(), out.size(), static_cast<off_t>(offset)));
    if (got < 0) fail_file(path_, "cannot read it: {}", system_error_text());
    if (got == 0) fail_file(path_, "it was truncated while being read, before byte {}", offset);
    out = out.subspan(got);
    offset += got;
  }
}

std::string InputFile::read_text(std::uint64_t offset, std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

StagedFile::StagedFile(Path path) : path_(std::move(path)) {
  struct stat existing {};
  const bool exists = stat(path_.c_str(), &existing) == 0;
  if (!exists && errno != ENOENT) fail_file(path_, "cannot write it: {}", system_error_text());
  if (exists && !S_ISREG(existing.st_mode)) {
    fail_file(path_, "it exists, and is not a regular file");
  }
  std::random_device entropy;
  temporary_ = path_.parent_path() / fmt::format(".repliq-{:08x}{:08x}.tmp", entropy(), entropy());
  descriptor_ = Descriptor(open(folder_of(path_).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, 0666));
  nameless_ = descriptor_ && access(link_to(descriptor_).c_str(), F_OK) == 0;
  if (!nameless_) {
    descriptor_ =
        Descriptor(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  }
  if (!descriptor_) fail_file(path_, "cannot write it: {}", system_error_text());
  if (exists) fchmod(descriptor_.get(), existing.st_mode & ACCESSPERMS);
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
  if (fsync(descriptor_.get()) != 0 ||
      (nameless_ && linkat(AT_FDCWD, link_to(descriptor_).c_str(), AT_FDCWD, temporary_.c_str(),
                           AT_SYMLINK_FOLLOW) != 0)) {
    fail_file(path_, "cannot write it: {}", system_error_text());
  }
  descriptor_ = Descriptor();
  buffer_.shrink_to_fit();
}

void StagedFile::publish() {
  if (rename(temporary_.c_str(), path_.c_str()) != 0) {
    fail_file(path_, "cannot replace it: {}", system_error_text());
  }
  temporary_.clear();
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
