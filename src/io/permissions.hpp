#pragma once

#include <optional>
#include <span>
#include <string>

#include "io/file.hpp"

namespace repliq::detail {

/// Who may use a file: its owner, group, mode and access control list.
class Permissions {
 public:
  /// No more than each of `files` allows. Nothing if none of them exists.
  static std::optional<Permissions> common_to(std::span<const Path> files);

  /// Gives them to a file that this process has made. Where it may not give all, as with a group
  /// that it is no member of, the file is left with less.
  void apply_to(const Path& file) const;

 private:
  Permissions(const Path& file, const struct stat& status);
  void keep_for_owner_alone();

  uid_t owner_;
  gid_t group_;
  mode_t mode_;
  std::string acl_;
};

}  // namespace repliq::detail
