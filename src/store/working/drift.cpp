#include <algorithm>
#include <map>

#include <repliq/average.hpp>

#include "device/host/kernels.hpp"
#include "memory/digests.hpp"
#include "store/verify.hpp"
#include "store/working/party.hpp"

namespace repliq {
namespace {

using namespace detail;
using BufferDigests = std::vector<std::uint64_t>;

BufferDigests digest_buffers(Call& call, const Party::Member& member) {
  const WorkingState& copy = *member.copy;
  Pools& pools = *copy.runtime->pools;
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

/// Collective. Returns each buffer's most common digest, and lists the replicas that have another.
BufferDigests find_drift(Call& call, const WorkingState& layout,
                         const std::vector<BufferDigests>& own, VerifyReport& report) {
  MessageWriter writer;
  for (const BufferDigests& digests : own) writer.put_list(digests);
  std::map<std::pair<int, int>, BufferDigests> replicas;
  for (int rank = 0; const Message& message : call.all_gather(writer.take())) {
    MessageReader reader(message);
    for (int device = 0; !reader.done(); ++device)
      replicas[{rank, device}] = reader.get_list<std::uint64_t>();
    ++rank;
  }
  BufferDigests right = replicas.begin()->second;
  for (std::size_t buffer = 0; buffer < right.size(); ++buffer) {
    std::map<std::uint64_t, int> support;
    for (const auto& [place, digests] : replicas) ++support[digests[buffer]];
    for (const auto& [digest, count] : support) {
      if (count > support.at(right[buffer])) right[buffer] = digest;
    }
    for (const auto& [place, digests] : replicas) {
      if (digests[buffer] != right[buffer])
        report.mismatches.push_back(
            {layout.buffers[buffer].names.front(), place.first, place.second});
    }
  }
  return right;
}

}  // namespace

VerifyReport verify(Contributions contributions) {
  Party party(*runtime_of(contributions));
  party.assemble(contributions);
  VerifyReport report;
  party.runtime().job.run("verify of working copies", [&](Call& call) {
    std::vector<BufferDigests> own;
    MessageWriter summary;
    call.attempt([&] {
      party.check();
      for (const Party::Member& member : party.members()) {
        own.push_back(digest_buffers(call, member));
        summary.put(member.copy->description_hash())
            .put(digest_bytes(std::as_bytes(std::span(own.back()))));
      }
    });
    call.agree();

    // Every array's digest travels only if there is something to find.
    std::vector<std::uint64_t> descriptions;
    std::vector<std::uint64_t> contents;
    for (const Message& message : call.all_gather(summary.take())) {
      for (MessageReader reader(message); !reader.done(); ++report.replicas) {
        descriptions.push_back(reader.get<std::uint64_t>());
        contents.push_back(reader.get<std::uint64_t>());
      }
    }
    if (std::ranges::count(descriptions, descriptions.front()) < std::ssize(descriptions))
      party.report_difference(call, descriptions.front());
    const WorkingState& layout = *party.members().front().copy;
    const bool alike = std::ranges::count(contents, contents.front()) == std::ssize(contents);
    const BufferDigests right = alike ? own.front() : find_drift(call, layout, own, report);
    for (std::size_t index = 0; index < right.size(); ++index) {
      const WorkingState::Buffer& buffer = layout.buffers[index];
      for (const std::string& name : buffer.names)
        report.digest += digest_term_of_array(name, buffer.dtype, buffer.shape, right[index]);
    }
  });
  return report;
}

}  // namespace repliq
