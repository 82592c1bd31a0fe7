#include "replication/shard_commit.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "memory/array_copy.hpp"
#include "memory/digests.hpp"
#include "model/cast.hpp"
#include "model/intake.hpp"
#include "model/manifest.hpp"
#include "model/shard_plan.hpp"

namespace repliq::detail {
namespace {

/// For each shard, the position of the first that has the very same values in the same box.
std::vector<std::size_t> find_ties(std::span<const Shard> shards) {
  std::vector<std::size_t> sources;
  std::unordered_multimap<const void*, std::size_t> by_address;
  for (const Shard& shard : shards) {
    const Array& value = shard.value;
    const auto [first, last] = by_address.equal_range(value.data());
    const auto twin = std::find_if(first, last, [&](const auto& entry) {
      const Shard& other = shards[entry.second];
      return are_tied(other.value, value) && other.whole == shard.whole &&
             other.start == shard.start;
    });
    const bool is_first = twin == last;
    sources.push_back(is_first ? sources.size() : twin->second);
    if (is_first && value.bytes() > 0) by_address.emplace(value.data(), sources.back());
  }
  return sources;
}

/// One rank's part in the commit. Each writes its own boxes as a version of their own, whose arrays
/// are named by name_of_part. The writer gets the manifests of those, and joins them.
class ShardCommit {
 public:
  ShardCommit(StoreState& store, Call& call, std::span<const Shard> shards, Stream stream,
              const CommitOptions& options)
      : store_(store),
        local_(store.local()),
        call_(call),
        shards_(shards),
        stream_(stream),
        options_(options) {}

  std::uint64_t run() {
    call_.attempt([&] { describe_own(); });
    agree_on_plan();
    compare_overlaps();
    call_.attempt([&] { write_own_boxes(); });
    call_.agree();
    gather_at_writer();

    std::set<int> owners;
    for (const ShardPlan::Entry& array : plan_->arrays) {
      for (const ShardPlan::Piece& piece : array.pieces) owners.insert(piece.holder.rank);
    }
    const auto join = [&](Draft& draft) { join_boxes(draft); };
    const SyncReport report =
        store_.publish(call_, {.root = store_.writer(), .write = join, .owners = owners});
    // The other ranks have counted all of the version as yet to be fetched, and the writer none.
    for (const auto& [rank, version] : by_rank_) {
      const bool is_writer = call_.rank() == store_.writer();
      const auto bytes = static_cast<std::int64_t>(version->bytes_written);
      local_.traffic().unfetched_bytes +=
          (is_writer ? bytes : 0) - (rank == call_.rank() ? bytes : 0);
    }
    return report.version;
  }

 private:
  void describe_own() {
    store_.refuse_if_follower();
    if (store_.options().mode != Sync::lazy) {
      reject(
          "cannot commit shards to store {}: it is immediate, and would put all of them on every "
          "rank; "
          "make it lazy",
          quote(store_.name()));
    }
    require_castable(options_);
    store_.group().synchronize();
    for (const auto& [name, value, whole, start] : shards_) {
      require_value(local_.backend(), name, value);
      require_fit(name, {start, value.shape()}, whole);
      byte_size(value.dtype(), whole);
      if (value.bytes() > 0) Cut::of(value.dtype(), whole, {start, value.shape()});
    }
    const std::vector<std::size_t> sources = find_ties(shards_);
    std::vector<std::vector<std::string>> tied_names(shards_.size());
    for (std::size_t index = 0; index < shards_.size(); ++index)
      tied_names[sources[index]].push_back(shards_[index].name);
    for (const auto& [name, value, whole, start] : shards_) {
      const std::size_t source = sources[infos_.size()];
      infos_.push_back({name,
                        value.dtype(),
                        stored_dtype(options_, tied_names[source], value.dtype()),
                        whole,
                        {start, value.shape()},
                        source});
    }
  }

  /// Collective. A trainer's shards are the same at every step, and so is their plan.
  void agree_on_plan() {
    StoreState::LastShards& last = store_.last_shards();
    Message own = describe_shards(infos_);
    if (call_.agree(!last.plan || own != last.description ? 1 : 0) != 0) {
      last = {};
      const std::vector<Message> all = call_.all_gather(own);
      call_.attempt([&] { last = {std::move(own), std::make_shared<ShardPlan>(all)}; });
      call_.agree();
    }
    plan_ = last.plan;
  }

  Array own_values(std::size_t shard, const Box& box) const {
    return view_of(shards_[shard].value, relative_to(box, shards_[shard].start));
  }

  /// Collective.
  void compare_overlaps() {
    if (plan_->overlaps.empty()) return;
    MessageWriter own;
    call_.attempt([&] {
      std::vector<Array> values;
      for (const ShardPlan::Overlap& overlap : plan_->overlaps) {
        for (const auto [rank, shard] : overlap.holders) {
          if (rank == call_.rank()) values.push_back(own_values(shard, overlap.box));
        }
      }
      for (const std::uint64_t digest : start_digests(*local_.pools, values, stream_)())
        own.put(digest);
    });
    call_.agree();
    const std::vector<Message> all = call_.all_gather(own.take());
    std::vector<MessageReader> readers(all.begin(), all.end());
    call_.attempt([&] {
      for (const auto& [array, box, holders] : plan_->overlaps) {
        const auto first = readers[holders[0].rank].get<std::uint64_t>();
        for (const ShardPlan::Holder& other : std::span(holders).subspan(1)) {
          if (readers[other.rank].get<std::uint64_t>() == first) continue;
          fail(
              ErrorCode::mismatch,
              "the shards of array {} on rank {} and on rank {} both have box {}, and differ there",
              quote(plan_->arrays[array].name), holders[0].rank, other.rank, to_string(box));
        }
      }
    });
  }

  void write_own_boxes() {
    require_kept_arrays(options_, plan_->arrays, &ShardPlan::Entry::name);
    const std::unique_ptr<Draft> draft = store_.new_draft();
    std::size_t bytes = 0;
    for (const ShardInfo& info : infos_) bytes += byte_size(info.stored_dtype, info.box.shape);
    taking_host_memory(bytes, [&] {
      Intake intake(draft->packer(), stream_);
      std::map<std::pair<std::size_t, std::string>, const Revision*> copies;
      for (const ShardPlan::Entry& array : plan_->arrays) {
        for (const auto& [box, holder] : array.pieces) {
          if (holder.rank != call_.rank()) continue;
          const std::string name = name_of_part(array.name, box);
          const Revision*& copy = copies[{infos_[holder.shard].source, to_string(box)}];
          if (copy != nullptr) {
            draft->set_tied(name, *copy);
            continue;
          }
          draft->set(*(copy = &intake.cast_in(name, own_values(holder.shard, box), array.dtype)));
          call_.keep_alive();
        }
      }
      intake.finish();
    });
    for (const auto& [key, value] : options_.metadata) draft->set_metadata(key, value);
    draft->packer().seal();
    Compactor unused;
    const VersionRef own = by_rank_[call_.rank()] = draft->apply_to(*empty_, unused).version;
    manifests_.push_back(write_manifest(list_changes(own, 0, local_.directory)));
  }

  /// Collective.
  void gather_at_writer() {
    const int writer = store_.writer();
    if (call_.rank() != writer) return call_.send(std::move(manifests_.at(0)), {&writer, 1});
    manifests_.resize(call_.ranks());
    for (int rank = 0; rank < call_.ranks(); ++rank) {
      if (rank != writer) manifests_[rank] = call_.receive(rank);
    }
  }

  void join_boxes(Draft& draft) {
    for (int rank = 0; rank < call_.ranks(); ++rank) {
      VersionRef& version = by_rank_[rank];
      if (!version) {
        version = read_manifest(manifests_[rank], *empty_,
                                {draft.packer().packing().store, call_.ranks()}, local_.pools,
                                local_.directory)
                      .version;
      }
      draft.count_written(version->bytes_written);
    }
    join_metadata(draft);
    for (const ShardPlan::Entry& array : plan_->arrays) {
      if (array.pieces.empty()) {
        draft.set(draft.packer().reserve(array.name, array.dtype, array.shape, {Pack::host_home}));
      } else {
        draft.set_tied(array.name, join_array(draft, array));
      }
    }
  }

  void join_metadata(Draft& draft) const {
    std::map<std::string_view, int> first_ranks;
    for (const auto& [rank, version] : by_rank_) {
      for (const auto& [key, value] : *version->metadata) {
        const int first = first_ranks.try_emplace(key, rank).first->second;
        if (first == rank) draft.set_metadata(key, value);
        if (by_rank_.at(first)->metadata->at(key) != value)
          fail(ErrorCode::mismatch, "ranks {} and {} differ on metadata {}", first, rank,
               quote(key));
      }
    }
  }

  /// The array's values, under any name.
  const Revision& join_array(Draft& draft, const ShardPlan::Entry& array) {
    std::vector<Part> parts;
    std::vector<ValueId> values;
    for (const auto& [box, holder] : array.pieces) {
      const auto [revision, keeper] =
          by_rank_.at(holder.rank)->arrays.find_with_keeper(name_of_part(array.name, box));
      if (array.pieces.size() == 1) return *revision;
      parts.push_back({box, revision, *keeper});
      values.push_back(id_of(*revision));
    }
    // Tied names have the same parts, and so get one value.
    std::shared_ptr<Pack>& whole = wholes_[values];
    if (!whole) {
      whole = std::make_shared<Pack>(local_.pools, local_.next_id(), Pack::host_home);
      whole->store = draft.packer().packing().store;
      whole->parts = std::move(parts);
    }
    return whole->add_revision(array.name, array.shape, array.dtype, 0,
                               byte_size(array.dtype, array.shape));
  }

  StoreState& store_;
  LocalState& local_;
  Call& call_;
  std::span<const Shard> shards_;
  Stream stream_;
  const CommitOptions& options_;
  const VersionRef empty_ = store_.head().get()->emptied();

  std::vector<ShardInfo> infos_;
  std::shared_ptr<const ShardPlan> plan_;
  /// This rank's, and on the writer every rank's.
  std::vector<Message> manifests_;
  std::map<int, VersionRef> by_rank_;
  std::map<std::vector<ValueId>, std::shared_ptr<Pack>> wholes_;
};

}  // namespace

std::uint64_t commit_shards(StoreState& store, std::span<const Shard> shards, Stream stream,
                            const CommitOptions& options, FunctionRef<void()> check) {
  std::uint64_t version = 0;
  store.run("commit of shards", [&](Call& call) {
    const Call::Subject subject(
        call, [&] { return shards.empty() ? "" : name_arrays(shards[0].name, shards.size()); });
    call.attempt(check);
    version = ShardCommit(store, call, shards, stream, options).run();
  });
  return version;
}

}  // namespace repliq::detail
