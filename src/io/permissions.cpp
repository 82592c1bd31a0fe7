#include "io/permissions.hpp"

#include <algorithm>
#include <system_error>

#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

namespace repliq::detail {
namespace {

constexpr const char* acl_attribute = "system.posix_acl_access";
constexpr auto same_owner = static_cast<uid_t>(-1);
constexpr auto same_group = static_cast<gid_t>(-1);

/// Whether `link` leads into a folder that is closed to others, and that the link is not in.
bool leads_into_closed_folder(const Path& link) {
  namespace fs = std::filesystem;
  std::error_code error;
  if (!fs::is_symlink(link, error)) return false;
  const Path target = fs::canonical(link, error).parent_path();
  const Path home = fs::canonical(folder_of(link), error);
  Path folder;
  bool shared = true;
  auto home_part = home.begin();
  for (const Path& part : target) {
    folder /= part;
    shared = shared && home_part != home.end() && *home_part == part;
    if (shared) ++home_part;
    const fs::perms mode = fs::status(folder, error).permissions();
    if (!shared && (mode & fs::perms::others_exec) == fs::perms::none) return true;
  }
  return false;
}

}  // namespace

Permissions::Permissions(const Path& file, const struct stat& status)
    : owner_(status.st_uid),
      group_(status.st_gid),
      mode_(status.st_mode & ACCESSPERMS),
      acl_(XATTR_SIZE_MAX, '\0') {
  acl_.resize(
      std::max<ssize_t>(getxattr(file.c_str(), acl_attribute, acl_.data(), acl_.size()), 0));
  if (leads_into_closed_folder(file)) keep_for_owner_alone();
}

std::optional<Permissions> Permissions::common_to(std::span<const Path> files) {
  std::optional<Permissions> common;
  for (const Path& file : files) {
    struct stat status {};
    if (stat(file.c_str(), &status) != 0) continue;
    const Permissions own(file, status);
    if (!common) common = own;
    common->mode_ &= own.mode_;
    if (own.group_ != common->group_ || own.acl_ != common->acl_) common->keep_for_owner_alone();
  }
  return common;
}

void Permissions::keep_for_owner_alone() {
  mode_ &= S_IRWXU;
  acl_.clear();
}

void Permissions::apply_to(const Path& file) const {
  const char* name = file.c_str();
  mode_t mode = mode_;
  removexattr(name, acl_attribute);  // The list that the folder gives to new files.
  if (chown(name, same_owner, group_) != 0) {
    // In another group, only the rights that everybody had are safe.
    const mode_t everybody = acl_.empty() ? mode & (mode >> 3) & S_IRWXO : 0;
    mode = (mode & S_IRWXU) | everybody << 3 | everybody;
  } else if (!acl_.empty() && setxattr(name, acl_attribute, acl_.data(), acl_.size(), 0) != 0) {
    mode &= S_IRWXU;
  }
  // These fail on file systems without modes, and for all but root, which leaves nothing wider.
  chmod(name, mode);
  [[maybe_unused]] const int given_away = chown(name, owner_, same_group);
}

}  // namespace repliq::detail
