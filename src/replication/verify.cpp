#include "replication/verify.hpp"

#include <algorithm>
#include <set>
#include <span>

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "memory/digests.hpp"
#include "replication/digest_vote.hpp"

namespace repliq::detail {
namespace {

using Ballot = DigestVote::Ballot;
/// For each of this rank's replicas and each revision, a digest of the bytes that are really there,
/// or none if it is not resident.
using Digests = std::vector<std::vector<std::optional<std::uint64_t>>>;

Digests digest_replicas(Call& call, LocalState& local,
                        const std::vector<const Revision*>& revisions) {
  Digests digests(local.host_replica() + 1, Digests::value_type(revisions.size()));
  for (std::size_t replica = 0; replica < digests.size(); ++replica) {
    const Device device =
        replica == local.host_replica() ? Device{} : local.backend().devices()[replica];
    Backend& backend = local.pools->backend_of(device);
    const Queue queue = backend.queue(device, Lane::download);
    for (std::size_t next = 0; next < revisions.size(); call.keep_alive()) {
      std::vector<std::size_t> members;
      std::vector<ConstBytes> batch;
      std::size_t bytes = 0;
      for (; next < revisions.size() && bytes < gib; ++next) {
        const Revision& revision = *revisions[next];
        const Pack::Replica& copy = revision.pack->replicas[replica];
        if (!copy.filled) continue;
        device.is_host() ? wait(copy.ready) : backend.order_after(queue, copy.ready);
        members.push_back(next);
        bytes += batch.emplace_back(copy.data() + revision.offset, revision.bytes).size();
      }
      const std::vector<std::uint64_t> found = PendingDigests(*local.pools, batch, queue).get();
      for (std::size_t i = 0; i < members.size(); ++i) digests[replica][members[i]] = found[i];
    }
  }
  return digests;
}

/// A replica of a slice that is no longer as it arrived.
struct DamagedSlice {
  std::uint64_t array;
  std::shared_ptr<Pack> slice;
  std::size_t replica;
};

std::vector<DamagedSlice> find_damaged_slices(Call& call, LocalState& local,
                                              const Revisions& revisions) {
  Revisions slices;
  std::vector<std::uint64_t> arrays;
  for (std::size_t array = 0; array < revisions.size(); ++array) {
    for (const auto& slice : revisions[array]->pack->filled_slices()) {
      slices.push_back(slice->slicing->values);
      arrays.push_back(array);
    }
  }
  const Digests digests = digest_replicas(call, local, slices);
  std::vector<DamagedSlice> damaged;
  for (std::size_t replica = 0; replica < digests.size(); ++replica) {
    for (std::size_t index = 0; index < slices.size(); ++index) {
      Pack& slice = *slices[index]->pack;
      if (digests[replica][index] && digests[replica][index] != slice.values.at(0).digest)
        damaged.push_back({arrays[index], slice.shared_from_this(), replica});
    }
  }
  return damaged;
}

/// It compares stored values: whole arrays, and the parts of those that were committed in shards.
class Comparison {
 public:
  Comparison(Call& call, LocalState& local, const Version& version, std::optional<int> writer)
      : call_(call), local_(local), writer_(writer) {
    call.attempt([&] {
      arrays_ = version.arrays.sorted();
      revisions_ = stored_values(arrays_);
      for (const Revision* array : arrays_)
        for_each_stored(*array, [&](const Revision& /*values*/) { names_.push_back(array->name); });
    });
  }

  /// Collective. Returns the ballots that differ from what is taken for right.
  std::vector<Ballot> find_outliers() {
    call_.attempt([&] {
      digests_ = digest_replicas(call_, local_, revisions_);
      damaged_ = find_damaged_slices(call_, local_, revisions_);
    });
    call_.agree();
    const std::vector<std::uint64_t> references = share_references();
    return vote_.emplace(call_, references, own_ballots(references)).outliers();
  }

  /// Collective. Sends the array from a good replica, and writes it over this rank's bad ones.
  void restore(std::uint64_t array) {
    const Revision& revision = *revisions_[array];
    const Ballot* good = vote_->holder_of_winner(array);
    if (good == nullptr) return;
    for (std::size_t at = 0; at < revision.bytes; at += 16 * mib) {
      const Shape shape{static_cast<std::int64_t>(std::min(16 * mib, revision.bytes - at))};
      const auto part_of = [&](std::size_t replica) {
        return Array::borrow(revision.pack->replicas[replica].data() + revision.offset + at,
                             DType::u8, shape, revision.pack->device_of(replica));
      };
      const auto copy = [&](const Array& target, const Array& source, std::size_t replica) {
        const Device device = revision.pack->device_of(replica);
        const Queue queue = local_.pools->backend_of(device).queue(device, Lane::peer);
        call_.attempt([&] { copy_array(*local_.pools, target, source, queue.stream); });
      };
      Message bytes(shape[0], '\0');
      const auto in_message = [&] { return Array::borrow(bytes.data(), DType::u8, shape); };
      const std::size_t source = replica_read_by(good->device);
      if (call_.rank() == good->rank) copy(in_message(), part_of(source), source);
      call_.agree();
      bytes = call_.broadcast(std::move(bytes), good->rank);
      for (std::size_t replica = 0; replica < digests_.size(); ++replica) {
        const bool bad =
            digests_[replica][array].value_or(vote_->winner(array)) != vote_->winner(array);
        if (bad && !revision.pack->replicas[replica].loan)
          copy(part_of(replica), in_message(), replica);
      }
      for (const DamagedSlice& damaged : damaged_) {
        if (damaged.array == array) restore_slice(damaged, at, std::as_bytes(std::span(bytes)));
      }
    }
    for (const auto& [its_array, slice, replica] : damaged_) {
      if (its_array != array || replica == slice->host_replica()) continue;
      const auto on = [&, &slice = *slice](std::size_t index) {
        return Array::borrow(slice.replicas[index].data(), DType::u8,
                             {static_cast<std::int64_t>(slice.bytes)}, slice.device_of(index));
      };
      const Queue queue = local_.backend().queue(slice->device_of(replica), Lane::peer);
      call_.attempt([&, to = replica] {
        copy_array(*local_.pools, on(to), on(local_.host_replica()), queue.stream);
      });
    }
    call_.agree();
  }

  VerifyReport report(std::uint64_t version, const std::vector<Ballot>& outliers) const {
    VerifyReport report{version, 0, devices_, {}};
    for (std::size_t index = 0; const Revision* array : arrays_) {
      if (!is_sharded(*array))
        report.digest +=
            digest_term_of_array(array->name, array->dtype, array->shape, vote_->winner(index++));
      for (const Part& part : array->pack->parts) {
        report.digest += digest_term_of_array(name_of_part(array->name, part.box), array->dtype,
                                              part.box.shape, vote_->winner(index++));
      }
    }
    std::set<Replica> named;
    for (const Ballot& ballot : outliers) {
      if (named.insert(replica_of(ballot)).second)
        report.mismatches.push_back(
            {std::string(names_[ballot.array]), ballot.rank, ballot.device});
    }
    return report;
  }

  /// An array's name, a rank and a device.
  using Replica = std::tuple<std::string_view, int, int>;
  Replica replica_of(const Ballot& ballot) const {
    return {names_[ballot.array], ballot.rank, ballot.device};
  }

 private:
  /// Writes what a slice in host memory has of the `good` bytes, which start at `first` of its
  /// whole.
  static void restore_slice(const DamagedSlice& damaged, std::size_t first, ConstBytes good) {
    const Pack::Replica& replica = damaged.slice->replicas[damaged.replica];
    if (damaged.replica != damaged.slice->host_replica() || replica.loan) return;
    const Cut& cut = damaged.slice->slicing->cut;
    std::byte* run = replica.data();
    for_each_run_in(cut.layout, 0, damaged.slice->bytes,
                    [&](std::int64_t offset, std::size_t bytes) {
                      const std::size_t start = cut.offset + offset;
                      const std::size_t from = std::max(start, first);
                      const std::size_t to = std::min(start + bytes, first + good.size());
                      if (from < to)
                        std::memcpy(run + (from - start), good.data() + (from - first), to - from);
                      run += bytes;
                    });
  }

  int reference_rank(const Revision& revision) const {
    // A follower is alone, and has its server's digests.
    return call_.ranks() == 1 ? 0 : writer_.value_or(revision.pack->owner);
  }

  /// `device` is as in a mismatch.
  std::size_t replica_read_by(int device) const {
    return device == VerifyReport::host_memory ? local_.host_replica()
                                               : device % local_.replica_count();
  }

  std::vector<std::uint64_t> share_references() {
    MessageWriter own;
    own.put(local_.backend().devices().size());
    for (std::size_t i = 0; i < revisions_.size(); ++i) {
      if (reference_rank(*revisions_[i]) != call_.rank()) continue;
      const Pack& pack = *revisions_[i]->pack;
      const std::optional<std::uint64_t> now =
          digests_[writer_ ? pack.pushed_replica() : pack.home][i];
      own.put(pack.digest_at_commit(*revisions_[i]).value_or(now.value_or(0)));
    }
    const std::vector<Message> messages = call_.all_gather(own.take());
    std::vector<MessageReader> readers(messages.begin(), messages.end());
    devices_ = 0;
    for (MessageReader& reader : readers) devices_ += reader.get<std::size_t>();
    std::vector<std::uint64_t> references;
    for (const Revision* revision : revisions_) {
      references.push_back(readers[reference_rank(*revision)].get<std::uint64_t>());
    }
    return references;
  }

  /// A digest from the commit always stands. Without one, the writer's copy only breaks a tie, as
  /// it can go bad too.
  std::vector<Ballot> own_ballots(const std::vector<std::uint64_t>& references) const {
    std::vector<Ballot> ballots;
    const int first = local_.backend().is_host() ? 0 : VerifyReport::host_memory;
    for (int device = first; device < std::ssize(local_.backend().devices()); ++device) {
      const std::size_t replica = replica_read_by(device);
      for (std::size_t array = 0; array < revisions_.size(); ++array) {
        if (!digests_[replica][array]) continue;
        // A GPU's copy of a value on the host was made from that, and so is no further witness.
        const bool is_derived =
            revisions_[array]->pack->on_host && replica != local_.host_replica();
        const bool own_memory =
            !revisions_[array]->pack->replicas[replica].loan && (device <= 0 || replica > 0);
        ballots.push_back(
            {array, *digests_[replica][array], call_.rank(), static_cast<std::int16_t>(device),
             static_cast<std::int16_t>(writer_ && own_memory && !is_derived ? 1 : 0)});
      }
      for (const DamagedSlice& damaged : damaged_) {
        if (damaged.replica == replica)
          ballots.push_back({damaged.array, ~references[damaged.array], call_.rank(),
                             static_cast<std::int16_t>(device), 0});
      }
    }
    return ballots;
  }

  Call& call_;
  LocalState& local_;
  std::optional<int> writer_;
  Revisions arrays_;
  Revisions revisions_;
  /// For each of those, the name of its array.
  std::vector<std::string_view> names_;
  Digests digests_;
  std::vector<DamagedSlice> damaged_;
  std::size_t devices_ = 0;
  std::optional<DigestVote> vote_;
};

}  // namespace

VerifyReport verify_replicas(Call& call, LocalState& local, const Version& version,
                             std::optional<int> writer, bool repair) {
  Comparison comparison(call, local, version, writer);
  const std::vector<Ballot> outliers = comparison.find_outliers();
  VerifyReport report = comparison.report(version.number(), outliers);
  if (!repair || outliers.empty()) return report;

  std::set<std::uint64_t> arrays;
  for (const Ballot& ballot : outliers) arrays.insert(ballot.array);
  for (const std::uint64_t array : arrays) comparison.restore(array);
  std::set<Comparison::Replica> still_bad;
  for (const Ballot& ballot : comparison.find_outliers())
    still_bad.insert(comparison.replica_of(ballot));
  for (VerifyReport::Mismatch& mismatch : report.mismatches)
    mismatch.repaired = !still_bad.contains({mismatch.name, mismatch.rank, mismatch.device});
  return report;
}

}  // namespace repliq::detail
