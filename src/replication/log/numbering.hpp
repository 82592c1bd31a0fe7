#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "replication/log/version_log.hpp"

namespace repliq::detail {

/// Translates between a follower's version numbers and its server's. It does no I/O.
///
/// They start out equal. But a restarted server has a new *history*, which may count from 1 again,
/// and a follower's versions never go backwards. So a follower at version 7 that meets a new
/// history at version 3 takes that as its version 8, and from then on adds 5.
class Numbering {
 public:
  /// At each new connection, with the number that names the server's history.
  void meet(std::uint64_t history) {
    if (std::exchange(history_, history) != history) first_.reset();
  }

  std::uint64_t offset() const noexcept { return offset_; }
  /// The server's number for one of the follower's versions, or 0 if it is of another history.
  std::uint64_t to_server(std::uint64_t version) const {
    return first_ && version >= *first_ ? version - offset_ : 0;
  }

  Report to_server(Report report) const {
    report.head = to_server(report.head);
    for (auto* versions : {&report.pins, &report.uses.served, &report.uses.fetching}) {
      for (std::uint64_t& version : *versions) version = to_server(version);
      std::erase(*versions, 0);
    }
    return report;
  }

  /// `head` is the follower's.
  Announcement from_server(Announcement announcement, std::uint64_t head) {
    if (!first_) {
      first_ = std::max(announcement.version, head + 1);
      offset_ = *first_ - announcement.version;
    }
    announcement.version += offset_;
    if (announcement.base > 0) announcement.base += offset_;
    return announcement;
  }

 private:
  std::uint64_t history_ = 0;
  /// The follower's first version of this history.
  std::optional<std::uint64_t> first_;
  std::uint64_t offset_ = 0;
};

}  // namespace repliq::detail
