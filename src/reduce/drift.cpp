#include "reduce/drift.hpp"

#include <algorithm>

#include "group/fabric.hpp"
#include "memory/digests.hpp"
#include "reduce/inputs.hpp"
#include "replication/digest_vote.hpp"

namespace repliq::detail {
namespace {

using BufferDigests = std::vector<std::uint64_t>;

BufferDigests digest_buffers(Call& call, const ReductionInputs::Member& member) {
  const WorkingState& copy = *member.copy;
  Pools& pools = *copy.local->pools;
  const Event written = pools.backend().record({copy.device, member.stream});
  call.wait("the work on its own stream", [&] { return done(written); });
  BufferDigests digests;
  std::vector<ConstBytes> runs;
  for (const WorkingState::Buffer& buffer : copy.buffers) {
    if (copy.flat() != nullptr && !copy.device.is_host()) {
      runs.emplace_back(copy.flat() + buffer.offset, buffer.bytes);
    } else {
      digests.push_back(digest_values(pools, buffer.array, member.stream));
      call.keep_alive();
    }
  }
  return runs.empty() ? digests : PendingDigests(pools, runs, {copy.device, member.stream}).get();
}

}  // namespace

VerifyReport find_drift(LocalState& local, Group& group,
                        std::span<const Contribution> contributions) {
  ReductionInputs inputs(local);
  inputs.assemble(contributions);
  const WorkingState& layout = *inputs.members().front().copy;
  VerifyReport report;
  group.run("verify of working copies", [&](Call& call) {
    std::vector<DigestVote::Ballot> own;
    MessageWriter reference;
    call.attempt([&] {
      inputs.check();
      for (const ReductionInputs::Member& member : inputs.members()) {
        const BufferDigests digests = digest_buffers(call, member);
        const auto device = static_cast<std::int16_t>(member.copy->device.index());
        if (device == 0) reference.put(layout.description_hash()).put_list(digests);
        for (std::size_t buffer = 0; buffer < digests.size(); ++buffer)
          own.push_back({buffer, digests[buffer], call.rank(), device, 1});
      }
    });
    call.agree();

    // The first device of rank 0 sets the layout, and breaks ties.
    const Message first = call.broadcast(reference.take(), 0);
    MessageReader reader(first);
    const auto model = reader.get<std::uint64_t>();
    const bool differs = std::ranges::any_of(inputs.members(), [&](const auto& member) {
      return member.copy->description_hash() != model;
    });
    if (call.agree(differs ? 1 : 0) != 0) inputs.report_difference(call, model);
    const DigestVote vote(call, reader.get_list<std::uint64_t>(), own);

    std::vector<DigestVote::Ballot> outliers = vote.outliers();
    std::ranges::stable_sort(outliers, {}, &DigestVote::Ballot::array);
    for (const DigestVote::Ballot& ballot : outliers)
      report.mismatches.push_back(
          {layout.buffers[ballot.array].names.front(), ballot.rank, ballot.device});
    for (const int devices : call.fabric().devices_of_ranks) report.replicas += devices;
    for (std::size_t index = 0; index < layout.buffers.size(); ++index) {
      const WorkingState::Buffer& buffer = layout.buffers[index];
      for (const std::string& name : buffer.names)
        report.digest += digest_term_of_array(name, buffer.dtype, buffer.shape, vote.winner(index));
    }
  });
  return report;
}

}  // namespace repliq::detail
