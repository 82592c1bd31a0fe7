#include "io/file.hpp"

#include <utility>

#include <fcntl.h>
#include <unistd.h>

namespace repliq::detail {
namespace {

bool same_file(const struct stat& a, const struct stat& b) {
  return a.st_ino == b.st_ino && a.st_mtim.tv_sec == b.st_mtim.tv_sec &&
         a.st_mtim.tv_nsec == b.st_mtim.tv_nsec;
}

}  // namespace

bool is_listed(const Path& path) {
  struct stat status {};
  return lstat(path.c_str(), &status) == 0;
}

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
  if (!same_file(now, status_)) fail_file(path_, "it was changed while being read");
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

bool InputFile::was_replaced() const {
  struct stat now {};
  try {
    // An NFS client may answer stat from its cache, but asks the server when a file is opened.
    open_file(now);
  } catch (const Error&) {
    if (stat(path_.c_str(), &now) != 0) return true;
  }
  return !same_file(now, status_);
}

void InputFile::spare_descriptor() {
  grant_ = ask_for_descriptor();
  if (!grant_) descriptor_ = Descriptor();
}

}  // namespace repliq::detail
