#include "replication/push/stripes.hpp"

#include <algorithm>
#include <unordered_map>

namespace repliq::detail {
namespace {

struct SourceRecord {
  std::uint64_t offset;
  std::uint64_t bytes;
  std::uint64_t origin;
  std::uint64_t position;
};

bool is_unread(const Stripe& extent) { return !extent.packs.front()->sources.empty(); }

}  // namespace

void share_sources(Call& call, const Packs& packs, const Readers& readers, int root) {
  MessageWriter writer;
  if (call.rank() == root) {
    std::unordered_map<const Origin*, std::size_t> numbers;
    for (const Origin* origin : readers.origins) numbers.emplace(origin, numbers.size());
    for (const auto& pack : packs) {
      writer.put(pack->sources.size());
      for (const auto& [offset, bytes, origin, position] : pack->sources)
        writer.put(SourceRecord{offset, bytes, numbers.at(origin), position});
    }
  }
  const Message message = call.broadcast(writer.take(), root);
  if (call.rank() == root) return;
  call.attempt([&] {
    MessageReader reader(message);
    for (const auto& pack : packs) {
      for (auto count = reader.get<std::size_t>(); count > 0; --count) {
        const auto [offset, bytes, origin, position] = reader.get<SourceRecord>();
        pack->sources.push_back({offset, bytes,
                                 readers.origins.empty() ? nullptr : readers.origins.at(origin),
                                 position});
      }
    }
  });
}

std::vector<Stripe> deal_out(const std::vector<Stripe>& extents, std::span<const int> readers,
                             std::size_t longest) {
  std::size_t total = 0;
  for (const Stripe& extent : extents)
    total += is_unread(extent) ? round_up(extent.bytes, block_alignment) : 0;
  if (total == 0 || readers.empty()) return extents;
  const std::size_t count = round_up(ceil_div(total, longest), readers.size());
  // A shorter read costs as much as one of this size.
  const std::size_t length = round_up(ceil_div(total, count), 64 * kib);

  std::vector<Stripe> stripes;
  for (std::size_t dealt = 0; const Stripe& extent : extents) {
    if (!is_unread(extent)) stripes.push_back(extent);
    for (std::size_t at = 0, bytes = 0; is_unread(extent) && at < extent.bytes; at += bytes) {
      bytes = std::min(extent.bytes - at, length - dealt % length);
      stripes.push_back({extent.packs, at, bytes, readers[dealt / length % readers.size()]});
      dealt += round_up(bytes, block_alignment);
    }
  }
  return stripes;
}

}  // namespace repliq::detail
