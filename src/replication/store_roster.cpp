#include "replication/store_roster.hpp"

#include <algorithm>

#include "group/call.hpp"

namespace repliq::detail {
namespace {

/// One of the job's stores.
struct Entry {
  std::uint64_t identity;
  std::string name;
  StoreOptions options;
  /// The old writer if it is here, and otherwise the first rank with the newest version.
  int writer;
  bool has_old_writer;
  std::uint64_t version;
};

/// Collective.
std::vector<Entry> gather_entries(Call& call, const std::vector<std::shared_ptr<StoreState>>& own) {
  MessageWriter writer;
  for (const auto& store : own) {
    if (store->identity() == 0) continue;
    writer.put(store->identity()).put_text(store->name());
    writer.put(store->options().mode).put(store->options().pin_limit);
    writer.put(store->writer() == store->group().rank()).put(store->head().number());
  }
  call.agree();
  std::vector<Entry> entries;
  for (int rank = 0; const Message& message : call.all_gather(writer.take())) {
    for (MessageReader reader(message); !reader.done();) {
      Entry entry{reader.get<std::uint64_t>(),
                  std::string(reader.get_text()),
                  {.mode = reader.get<Sync>(), .pin_limit = reader.get<std::size_t>()},
                  rank,
                  reader.get<bool>(),
                  reader.get<std::uint64_t>()};
      const auto known = std::ranges::find(entries, entry.identity, &Entry::identity);
      if (known == entries.end()) {
        entries.push_back(std::move(entry));
      } else if (std::pair(entry.has_old_writer, entry.version) >
                 std::pair(known->has_old_writer, known->version)) {
        *known = std::move(entry);
      }
    }
    ++rank;
  }
  return entries;
}

StoreLoss& loss_of(std::vector<StoreLoss>& losses, const std::string& name) {
  const auto known = std::ranges::find(losses, name, &StoreLoss::store);
  return known != losses.end() ? *known : losses.emplace_back(StoreLoss{name});
}

}  // namespace

void StoreRoster::add(const std::shared_ptr<StoreState>& store) {
  std::erase_if(stores_, std::mem_fn(&std::weak_ptr<StoreState>::expired));
  stores_.push_back(store);
}

std::vector<std::shared_ptr<StoreState>> StoreRoster::alive() const {
  std::vector<std::shared_ptr<StoreState>> stores;
  for (const auto& each : stores_) {
    if (auto store = each.lock()) stores.push_back(std::move(store));
  }
  return stores;
}

void StoreRoster::rejoin(const std::shared_ptr<Replicator>& replicator,
                         std::vector<StoreLoss>& losses) const {
  const std::vector<std::shared_ptr<StoreState>> own = alive();
  std::vector<Entry> entries;
  replicator->group->run("a regroup of stores",
                         [&](Call& call) { entries = gather_entries(call, own); });

  for (const Entry& entry : entries) {
    auto found = std::ranges::find(own, entry.identity, &StoreState::identity);
    if (found == own.end()) {
      found = std::ranges::find_if(own, [&](const auto& store) {
        return store->identity() == 0 && store->name() == entry.name;
      });
    }
    const auto note = [&](std::uint64_t newest, std::uint64_t chosen, bool is_whole) {
      if (entry.has_old_writer && chosen == newest && is_whole) return;
      StoreLoss& loss = loss_of(losses, entry.name);
      loss.writer_was_lost |= !entry.has_old_writer;
      if (loss.restored_version == loss.newest_version) {
        loss.newest_version = newest;
        loss.restored_version = is_whole ? chosen : 0;
      }
    };
    const StoreState::Rejoining rejoining{entry.identity, note};
    if (found != own.end()) {
      (*found)->join(replicator, entry.writer, rejoining);
    } else {
      // A rank that has dropped the store, or has not made it, takes part and drops it again.
      StoreOptions options = entry.options;
      options.writer = entry.writer;
      const StoreState passing(replicator, entry.name, options, rejoining);
    }
  }
}

}  // namespace repliq::detail
