#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "model/version.hpp"

namespace repliq::detail {

/// Knows which of a follower's versions are resident in full. Its server need not keep those.
class ResidentVersions {
 public:
  void add(const VersionRef& version) {
    std::erase_if(versions_, [](const auto& entry) { return entry.second.version.expired(); });
    versions_[version->number()] = {version};
  }

  bool contains(std::uint64_t number) {
    const auto found = versions_.find(number);
    const VersionRef version = found != versions_.end() ? found->second.version.lock() : nullptr;
    if (!version) return false;
    auto& unseen = found->second.unseen;
    if (!unseen) unseen = stored_values(version->arrays.set_after(0));
    while (!unseen->empty() && unseen->back()->pack->filled_replica()) unseen->pop_back();
    return unseen->empty();
  }

 private:
  struct Entry {
    std::weak_ptr<const Version> version;
    /// The arrays that have not been found resident yet.
    std::optional<std::vector<const Revision*>> unseen{};
  };

  std::map<std::uint64_t, Entry> versions_;
};

}  // namespace repliq::detail
