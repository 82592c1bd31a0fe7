#include "io/save_lock.hpp"

#include <cerrno>
#include <fstream>

#include <fcntl.h>
#include <unistd.h>

#include "core/backoff.hpp"
#include "io/layout.hpp"

namespace repliq::detail {

SaveLock::SaveLock(const Path& checkpoint, std::chrono::milliseconds patience,
                   FunctionRef<void()> waiting)
    : path_(checkpoint.parent_path() /
            fmt::format(".{}.repliq-lock", shard_stem(checkpoint).substr(0, 200))) {
  const Clock::time_point start = Clock::now();
  while (!try_lock()) {
    const Clock::duration waited = Clock::now() - start;
    if (std::chrono::duration_cast<std::chrono::milliseconds>(waited) > patience) {
      fail_file(checkpoint, "another save has held {} for {:.0f} s; remove it if none is running",
                quote(path_.native()), in_seconds(waited));
    }
    waiting();
    back_off(waited);
  }
  std::ifstream notes(path_);
  for (std::string name; std::getline(notes, name, '\0');) noted_.insert(name);
}

bool SaveLock::try_lock() {
  file_ =
      Descriptor(open(path_.c_str(), O_RDWR | O_APPEND | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666));
  if (!file_) {
    const bool foreign = errno == EACCES && access(folder_of(path_).c_str(), W_OK) == 0;
    if (foreign) return false;
    fail_file(path_, "cannot write it: {}", system_error_text());
  }
  // A lock of this kind belongs to the open file, so it keeps threads apart too. A file system that
  // has no locks gives another error, and must not keep a lone save from working.
  struct flock whole_file {};
  whole_file.l_type = F_WRLCK;
  if (fcntl(file_.get(), F_OFD_SETLK, &whole_file) != 0 && (errno == EAGAIN || errno == EACCES)) {
    return false;
  }
  // The last holder may have removed the file since it was opened here.
  struct stat held {};
  struct stat named {};
  return fstat(file_.get(), &held) == 0 && stat(path_.c_str(), &named) == 0 &&
         held.st_ino == named.st_ino;
}

SaveLock::~SaveLock() { unlink(path_.c_str()); }

void SaveLock::note_shards(const std::set<std::string>& names) {
  std::string notes;
  for (const std::string& name : names) notes.append(name).push_back('\0');
  // A note that is lost, as on a full disk, only leaves files behind if this process is killed.
  [[maybe_unused]] const ssize_t written = ::write(file_.get(), notes.data(), notes.size());
  noted_.insert(names.begin(), names.end());
}

}  // namespace repliq::detail
