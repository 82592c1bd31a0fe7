#include "working/lent_broadcast.hpp"

#include "model/commit_digests.hpp"
#include "replication/broadcast.hpp"
#include "working/pending_pull.hpp"

namespace repliq::detail {
namespace {

/// Collective. Whether NCCL can carry the root's arrays straight into the other ranks'.
bool can_go_direct(Call& call, const WorkingState& copy) {
  if (!call.fabric().hosts.transport->reaches_lent_arrays()) return false;
  const bool is_on_first_gpu = copy.device.index() == 0;
  return call.agree_on(is_on_first_gpu ? copy.description_hash() | 1 : 0) && is_on_first_gpu;
}

void reserve_buffers(Draft& draft, const WorkingState& copy) {
  for (const WorkingState::Buffer& buffer : copy.buffers) {
    const Revision& revision =
        draft.packer().reserve(buffer.names.front(), buffer.dtype, buffer.shape, {Pack::host_home});
    draft.set(revision);
    for (const std::string& name : std::span(buffer.names).subspan(1))
      draft.set_tied(name, revision);
  }
}

/// The transport's lanes then come after the work on `stream`, digests included.
LentArrays lend_buffers(const WorkingState& copy, const Version& next, bool takes_digests,
                        Stream stream) {
  LentArrays lent;
  std::vector<DigestSource> digests;
  for (const WorkingState::Buffer& buffer : copy.buffers) {
    const Revision& revision = next.at(buffer.names.front());
    if (revision.bytes > 0) lent.by_pack[revision.pack].push_back({buffer.array, revision.offset});
    const std::optional<DigestSource> source = digest_source(revision, buffer.array);
    if (takes_digests && source) digests.push_back(*source);
  }
  Backend& backend = copy.local->backend();
  record_digests(*copy.local->pools, digests, {copy.device, stream});
  const Event earlier_work = backend.record({copy.device, stream});
  copy.hold_until(earlier_work);
  for (const Lane lane : {Lane::flatten, Lane::unflatten})
    backend.order_after(backend.queue(copy.device, lane), earlier_work);
  return lent;
}

}  // namespace

SyncReport broadcast_working_copy(StoreState& store, const std::shared_ptr<WorkingState>& copy,
                                  int root, Stream stream) {
  const bool is_root = store.group().rank() == root;
  const bool is_lazy = store.options().mode == Sync::lazy;
  bool is_direct = false;
  SyncReport report;
  VersionRef version;
  store.run(fmt::format("broadcast of a working copy from rank {}", root), [&](Call& call) {
    const Call::Subject subject(call, [&] {
      return copy->arrays.empty() ? "" : name_arrays(copy->arrays[0].name, copy->arrays.size());
    });
    call.attempt([&] {
      copy->require_context(store.local());
      copy->require_whole("broadcast");
      copy->require_idle();
      store.group().synchronize();
      copy->local->backend().refuse_capture({copy->device, stream});
      for (const WorkingState::Buffer& buffer : copy->buffers) buffer.array.require_valid();
      if (is_root) copy->require_valid();
    });
    Publication publication = publication_of(copy->arrays, root, stream);
    is_direct = can_go_direct(call, *copy);
    if (is_direct) {
      publication.write = [&](Draft& draft) { reserve_buffers(draft, *copy); };
      publication.lend = [&](const Version& next) {
        LentArrays lent = lend_buffers(*copy, next, is_root && is_lazy, stream);
        if (!is_root) lent.before_use = [&] { copy->invalidate(); };
        return lent;
      };
    }
    report = store.publish(call, publication);
    version = store.head().get();
    if (is_lazy)
      call.agree();  // Until every rank has pinned this version, the root makes no other.
  });

  if (!is_root && !is_direct) {
    PendingPull(copy, store.replicator(), version, {}).apply(stream);
    return report;
  }
  for (WorkingState::Buffer& buffer : copy->buffers)
    buffer.holds = id_of(version->at(buffer.names.front()));
  ++copy->exchanges;
  *copy->valid = true;
  return report;
}

}  // namespace repliq::detail
