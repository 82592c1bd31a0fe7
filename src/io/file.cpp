#include "io/file.hpp"

#include <cstring>
#include <utility>

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

namespace repliq::detail {
namespace {

bool same_file(const struct stat& a, const struct stat& b) {
  return a.st_ino == b.st_ino && a.st_mtim.tv_sec == b.st_mtim.tv_sec &&
         a.st_mtim.tv_nsec == b.st_mtim.tv_nsec;
}

struct flock lock_on_byte(short type, std::uint64_t position) {
  return {.l_type = type,
          .l_whence = SEEK_SET,
          .l_start = static_cast<off_t>(position),
          .l_len = 1,
          .l_pid = 0};
}

std::size_t bytes_this_thread_had_from_storage() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return static_cast<std::size_t>(usage.ru_inblock) * 512;
}

/// Says whether it could. Direct reads must be aligned, which arrays in a file are not, so they go
/// through a buffer that is small enough to stay in the processor's cache.
bool read_direct(int file, std::uint64_t offset, Bytes out) {
  constexpr std::size_t sector = 4 * kib;
  struct alignas(sector) Buffer : std::array<std::byte, 2 * mib + sector> {};
  thread_local const auto buffer = std::make_unique<Buffer>();
  const Descriptor direct(
      open(fmt::format("/proc/self/fd/{}", file).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT));
  while (direct && !out.empty()) {
    const std::size_t lead = offset % sector;
    const std::size_t bytes = std::min(out.size(), buffer->size() - lead);
    if (std::cmp_less(pread(direct.get(), buffer->data(), round_up(lead + bytes, sector),
                            static_cast<off_t>(offset - lead)),
                      lead + bytes))
      return false;
    std::memcpy(out.data(), buffer->data() + lead, bytes);
    out = out.subspan(bytes);
    offset += bytes;
  }
  return out.empty();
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
  struct stat now {};
  const Descriptor reopened = descriptor_ ? Descriptor() : open_file(now);
  const int file = descriptor_ ? descriptor_.get() : reopened.get();
  out.size() < mib ? read_buffered(file, offset, out) : read_the_faster_way(file, offset, out);
  // Afterwards, since a write changes the file's time before its bytes.
  if (fstat(file, &now) != 0 || !same_file(now, status_))
    fail_file(path_, "it was changed while being read");
}

void InputFile::read_the_faster_way(int file, std::uint64_t offset, Bytes out) const {
  const bool is_direct = race_->next_is_direct();
  const std::size_t fetched = bytes_this_thread_had_from_storage();
  const auto start = std::chrono::steady_clock::now();
  // After any failure, a buffered read either succeeds or finds the cause.
  if (!is_direct || !read_direct(file, offset, out)) {
    if (is_direct) race_->rule_out_direct();
    read_buffered(file, offset, out);
  }
  race_->note(is_direct, out.size(), bytes_this_thread_had_from_storage() - fetched,
              std::chrono::steady_clock::now() - start);
}

void InputFile::read_buffered(int file, std::uint64_t offset, Bytes out) const {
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

bool InputFile::mark(std::uint64_t position) const noexcept {
  struct flock lock = lock_on_byte(F_RDLCK, position);
  return descriptor_ && fcntl(descriptor_.get(), F_OFD_SETLK, &lock) == 0;
}

bool InputFile::has_mark(std::uint64_t position) const noexcept {
  struct flock lock = lock_on_byte(F_WRLCK, position);
  return fcntl(descriptor_.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type == F_RDLCK &&
         lock.l_start == static_cast<off_t>(position) && lock.l_len == 1;
}

void InputFile::forgo_readahead() const noexcept {
  posix_fadvise(descriptor_.get(), 0, 0, POSIX_FADV_RANDOM);
}

void InputFile::spare_descriptor() {
  grant_ = ask_for_descriptor();
  if (!grant_) descriptor_ = Descriptor();
}

}  // namespace repliq::detail
