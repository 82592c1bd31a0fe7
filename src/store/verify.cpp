#include "store/verify.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>

#include "core/array_access.hpp"
#include "device/host/kernels.hpp"
#include "memory/array_copy.hpp"
#include "store/replica_digests.hpp"

namespace repliq::detail {
namespace {

/// What one device holds of an array about which there is doubt.
struct Vote {
  std::uint64_t array;
  std::uint64_t digest;
  std::int32_t rank;
  std::int16_t device;
  /// 0 for a view of memory that another device is counted for.
  std::int16_t weight;
};

class Comparison {
 public:
  Comparison(Call& call, Runtime& runtime, const Version& version, std::optional<int> writer)
      : call_(call), runtime_(runtime), writer_(writer) {
    call.attempt([&] { revisions_ = version.arrays.sorted(); });
  }

  /// Collective. Returns the votes that differ from what is taken for right.
  std::vector<Vote> find_outliers() {
    call_.attempt([&] { digests_ = digest_replicas(call_, runtime_, revisions_); });
    call_.agree();
    share_references();
    votes_ = gather(own_votes(doubted_arrays()));

    // Without a digest from the commit, the writer's copy only breaks a tie, as it can go bad too.
    std::map<std::uint64_t, std::map<std::uint64_t, int>> support;
    for (const Vote& vote : votes_) {
      if (writer_) support[vote.array][vote.digest] += vote.weight;
    }
    for (auto& [array, counts] : support) {
      for (const auto& [digest, count] : counts) {
        if (count > counts[right_[array]]) right_[array] = digest;
      }
    }
    std::vector<Vote> outliers = votes_;
    std::erase_if(outliers, [&](const Vote& vote) { return vote.digest == right_[vote.array]; });
    return outliers;
  }

  /// Collective. Sends the array from a good replica, and writes it over this rank's bad ones.
  void restore(std::uint64_t array) {
    const Revision& revision = *revisions_[array];
    const auto good = std::ranges::find_if(votes_, [&](const Vote& vote) {
      return vote.array == array && vote.digest == right_[array];
    });
    if (good == votes_.end()) return;
    for (std::size_t at = 0; at < revision.bytes; at += 16 * mib) {
      const Shape shape{static_cast<std::int64_t>(std::min(16 * mib, revision.bytes - at))};
      const auto part_of = [&](std::size_t replica) {
        return Array::borrow(revision.pack->replicas[replica].data() + revision.offset + at,
                             DType::u8, shape, revision.pack->device_of(replica));
      };
      const auto copy = [&](const Array& target, const Array& source, std::size_t replica) {
        const Queue queue = runtime_.backend().queue(revision.pack->device_of(replica), Lane::peer);
        call_.attempt([&] { copy_array(*runtime_.pools, target, source, queue.stream); });
      };
      Message bytes(shape[0], '\0');
      const auto in_message = [&] { return Array::borrow(bytes.data(), DType::u8, shape); };
      const std::size_t source = good->device % digests_.size();
      if (call_.rank() == good->rank) copy(in_message(), part_of(source), source);
      call_.agree();
      bytes = call_.broadcast(std::move(bytes), good->rank);
      for (std::size_t replica = 0; replica < digests_.size(); ++replica) {
        const bool bad = digests_[replica][array].value_or(right_[array]) != right_[array];
        if (bad && !revision.pack->replicas[replica].loan)
          copy(part_of(replica), in_message(), replica);
      }
    }
    call_.agree();
  }

  VerifyReport report(std::uint64_t version, const std::vector<Vote>& outliers) const {
    VerifyReport report{version, 0, devices_, {}};
    for (std::size_t i = 0; i < revisions_.size(); ++i) {
      const Revision& revision = *revisions_[i];
      report.digest +=
          digest_term_of_array(revision.name, revision.dtype, revision.shape, right_[i]);
    }
    for (const Vote& vote : outliers) {
      report.mismatches.push_back(
          {std::string(revisions_[vote.array]->name), vote.rank, vote.device});
    }
    return report;
  }

 private:
  int reference_rank(const Revision& revision) const {
    return writer_.value_or(revision.pack->owner());
  }

  template <class T>
  std::vector<T> gather(const std::vector<T>& own) {
    std::vector<T> all;
    for (const Message& message : call_.all_gather(MessageWriter().put_list(own).take())) {
      std::ranges::copy(MessageReader(message).get_list<T>(), std::back_inserter(all));
    }
    return all;
  }

  void share_references() {
    MessageWriter own;
    own.put(runtime_.backend().devices().size());
    for (std::size_t i = 0; i < revisions_.size(); ++i) {
      if (reference_rank(*revisions_[i]) != call_.rank()) continue;
      own.put(writer_ ? *digests_[0][i] : revisions_[i]->pack->digest_at_commit());
    }
    const std::vector<Message> messages = call_.all_gather(own.take());
    std::vector<MessageReader> readers(messages.begin(), messages.end());
    devices_ = 0;
    for (MessageReader& reader : readers) devices_ += reader.get<std::size_t>();
    right_.clear();
    for (const Revision* revision : revisions_) {
      right_.push_back(readers[reference_rank(*revision)].get<std::uint64_t>());
    }
  }

  std::set<std::uint64_t> doubted_arrays() {
    std::vector<std::uint64_t> own;
    for (std::size_t i = 0; i < revisions_.size(); ++i) {
      const auto differs = [&](const auto& replica) {
        return replica[i].value_or(right_[i]) != right_[i];
      };
      if (std::ranges::any_of(digests_, differs)) own.push_back(i);
    }
    const std::vector<std::uint64_t> all = gather(own);
    return {all.begin(), all.end()};
  }

  std::vector<Vote> own_votes(const std::set<std::uint64_t>& arrays) const {
    std::vector<Vote> votes;
    for (std::size_t device = 0; device < runtime_.backend().devices().size(); ++device) {
      const std::size_t replica = device % digests_.size();
      for (const std::uint64_t array : arrays) {
        if (!digests_[replica][array]) continue;
        const bool own_memory =
            device == replica && !revisions_[array]->pack->replicas[replica].loan;
        votes.push_back({array, *digests_[replica][array], call_.rank(),
                         static_cast<std::int16_t>(device),
                         static_cast<std::int16_t>(own_memory ? 1 : 0)});
      }
    }
    return votes;
  }

  Call& call_;
  Runtime& runtime_;
  std::optional<int> writer_;
  std::vector<const Revision*> revisions_;
  Digests digests_;
  std::size_t devices_ = 0;
  /// For each array, the digest that is taken for right.
  std::vector<std::uint64_t> right_;
  std::vector<Vote> votes_;
};

}  // namespace

std::uint64_t digest_term_of_array(std::string_view name, DType dtype, const Shape& shape,
                                   std::uint64_t digest) {
  const std::string line = fmt::format("{} {} {:016x}", name, describe(dtype, shape), digest);
  return digest_bytes(std::as_bytes(std::span(line)));
}

VerifyReport verify_replicas(Call& call, Runtime& runtime, const Version& version,
                             std::optional<int> writer, bool repair) {
  Comparison comparison(call, runtime, version, writer);
  const std::vector<Vote> outliers = comparison.find_outliers();
  VerifyReport report = comparison.report(version.number(), outliers);
  if (!repair || outliers.empty()) return report;

  std::set<std::uint64_t> arrays;
  for (const Vote& vote : outliers) arrays.insert(vote.array);
  for (const std::uint64_t array : arrays) comparison.restore(array);
  std::set<std::tuple<std::uint64_t, int, int>> still_bad;
  for (const Vote& vote : comparison.find_outliers())
    still_bad.emplace(vote.array, vote.rank, vote.device);
  for (std::size_t i = 0; i < outliers.size(); ++i) {
    report.mismatches[i].repaired =
        !still_bad.contains({outliers[i].array, outliers[i].rank, outliers[i].device});
  }
  return report;
}

}  // namespace repliq::detail
