#include "memory/workspace/backing_file.hpp"

#include <cerrno>

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "core/fail.hpp"
#include "memory/workspace/config.hpp"

namespace repliq::detail {

BackingFile::BackingFile(const WorkspaceConfig& config) {
  const auto refuse = [&](const std::string& reason) {
    fail(ErrorCode::file, "cannot use {}: {}", quote(config.file.native()), reason);
  };
  std::error_code no_folder;
  const int create = std::filesystem::is_directory(config.file, no_folder) ? O_TMPFILE
                     : config.initial_bytes > 0                            ? O_CREAT
                                                                           : 0;
  file_ = Descriptor(open(config.file.c_str(), O_RDWR | O_CLOEXEC | create, 0666));
  struct stat status {};
  if (!file_ || fstat(file_.get(), &status) != 0) refuse(system_error_text());
  if (!S_ISREG(status.st_mode)) refuse("it is not a regular file");
  // Threads and ranks that share a configuration would overwrite each other's arrays. Some cluster
  // file systems have no locks, which is no reason to fail.
  if (flock(file_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    refuse("another workspace is using it");
  }

  const std::size_t buffers = buffer_count(config);
  const std::size_t wanted = config.initial_bytes > 0
                                 ? config.initial_bytes
                                 : static_cast<std::size_t>(status.st_size) / buffers;
  if (wanted == 0) refuse("it is empty, and initial_bytes is 0");
  capacity_ = round_up(wanted, config.alignment);
  const std::size_t bytes = capacity_ * buffers;

  // Either would otherwise be a signal: SIGXFSZ here, or SIGBUS when the disk fills.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes)
    refuse("`ulimit -f` is too low");
  range_ = AddressRange(round_up(bytes, huge_page_bytes));
  errno = posix_fallocate(file_.get(), 0, static_cast<off_t>(bytes));
  if (errno == 0)
    mapping_ = map_shared(range_.bytes().first(bytes), file_.get(), 0, PROT_READ | PROT_WRITE);
  if (!mapping_) {
    const std::string reason = system_error_text();
    [[maybe_unused]] const int restored = ftruncate(file_.get(), status.st_size);
    refuse(reason);
  }
}

}  // namespace repliq::detail
