#include "replication/push/coding.hpp"

#include "group/fabric.hpp"

namespace repliq::detail {
namespace {

/// A shorter push is over in about the time that it takes to code it and agree on the result.
constexpr std::size_t least_coded_push = 32 * kib;

bool may_code_pushes(const LocalState& local, const Group& group) {
  return group.fabric().devices.topology.domains() > 1 &&
         may_code(local.settings.deltas, group.peers().nodes() > 1);
}

bool has_nccl(const Fabric& fabric) { return fabric.devices.transport->gpu_links() != nullptr; }

/// Compression alone never makes up for leaving NCCL.
bool leaves_nccl(const LocalState& local, const Fabric& fabric, const Update& update) {
  if (local.settings.deltas == Deltas::always) return !update.bases.empty();
  std::size_t without_base = 0;
  for (const auto& pack : update.packs)
    without_base += update.bases.contains(pack.get()) ? 0 : pack->bytes;
  return update.bytes >= TransportChoice::least_timed_bytes && without_base < update.bytes / 16 &&
         fabric.push_transport.codes();
}

}  // namespace

bool pushes_steps(const LocalState& local, const Group& group) {
  const Fabric& fabric = group.fabric();
  if (!may_code_pushes(local, group)) return false;
  if (local.settings.deltas == Deltas::always) return true;
  return has_nccl(fabric) ? fabric.push_transport.wants_bases() : fabric.push_link.wants_bases();
}

void choose_coding(const LocalState& local, const Group& group, const Bases& bases,
                   const Version& head, Update& update) {
  if (update.bytes < least_coded_push || !may_code_pushes(local, group)) return;
  for (const auto& pack : update.packs) {
    const Revision* current = head.arrays.find(pack->array_name);
    const std::shared_ptr<Pack> base = current != nullptr && current->pack->replicated
                                           ? current->pack->shared_from_this()
                                           : bases.own_for(*pack);
    // Only a base in host memory is sure to be within reach of either tier.
    if (base && base != pack && base->bytes == pack->bytes && (base->on_host || !pack->on_host))
      update.bases[pack.get()] = base;
  }
  update.coded = !has_nccl(group.fabric()) || leaves_nccl(local, group.fabric(), update);
  if (!update.coded) update.bases.clear();
}

}  // namespace repliq::detail
