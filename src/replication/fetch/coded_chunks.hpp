#pragma once

#include <compare>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "codec/chunk.hpp"
#include "core/backoff.hpp"
#include "model/pack.hpp"

namespace repliq::detail {

/// What became of a chunk that was to be coded. A raw one has no payload here.
struct CodedChunk {
  ChunkHeader header{};
  ConstBytes payload{};
  std::shared_ptr<const void> memory{};
};

/// The chunks that this rank has lately coded, or received coded. Every reader that asks for one
/// from the same base gets the same bytes, with no more work. Thread-safe.
class CodedChunks final : public Reclaimable {
 public:
  struct Key {
    std::uint64_t pack;
    std::uint64_t base;
    std::uint64_t offset;
    std::uint64_t bytes;

    auto operator<=>(const Key&) const = default;
  };

  explicit CodedChunks(std::size_t most_bytes) : most_bytes_(most_bytes) {}

  std::optional<CodedChunk> find(const Key& key) const {
    const std::lock_guard lock(mutex_);
    const auto found = chunks_.find(key);
    return found != chunks_.end() ? std::optional(found->second) : std::nullopt;
  }
  void add(const Key& key, const std::shared_ptr<Pack>& pack, const CodedChunk& chunk) {
    const std::lock_guard lock(mutex_);
    if (!chunks_.emplace(key, chunk).second) return;
    ages_.push_back({key, pack, Clock::now()});
    for (bytes_ += weight_of(chunk); bytes_ > most_bytes_; ages_.pop_front())
      drop(ages_.front().key);
  }
  /// Lets go of those whose packs have gone, and of any that is a minute old.
  void expire() {
    const std::lock_guard lock(mutex_);
    std::erase_if(ages_, [&, limit = Clock::now() - std::chrono::minutes(1)](const Age& age) {
      const bool is_stale = age.pack.expired() || age.added < limit;
      if (is_stale) drop(age.key);
      return is_stale;
    });
  }
  void purge() override {
    const std::lock_guard lock(mutex_);
    chunks_.clear();
    ages_.clear();
    bytes_ = 0;
  }
  void give_way_to(Device needy) override {
    if (needy.is_host()) purge();
  }

 private:
  struct Age {
    Key key;
    std::weak_ptr<Pack> pack;
    Clock::time_point added;
  };

  static std::size_t weight_of(const CodedChunk& chunk) { return chunk.payload.size() + kib; }
  void drop(const Key& key) { bytes_ -= weight_of(chunks_.extract(key).mapped()); }

  const std::size_t most_bytes_;
  mutable std::mutex mutex_;
  std::map<Key, CodedChunk> chunks_;
  /// The oldest first.
  std::deque<Age> ages_;
  std::size_t bytes_ = 0;
};

}  // namespace repliq::detail
