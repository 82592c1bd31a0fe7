#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "net/mailbox.hpp"
#include "replication/bases.hpp"
#include "replication/fetch/coded_chunks.hpp"
#include "replication/fetch/nccl_launcher.hpp"
#include "replication/members.hpp"

namespace repliq::detail {

/// What the parts of a replication service share: the fetcher, the server and the stores'
/// histories. Only the service's thread uses it.
struct ServiceContext {
  LocalState& local;
  /// This process's own, whose settings and coders serve whoever the peers are.
  Group& group;
  const std::shared_ptr<Bases> bases;
  Endpoint& endpoint;
  Members& members;
  const Terms terms;
  Fabric& fabric = group.fabric();
  Meter& network = endpoint.meter_in(local.traffic());
  Mailbox mailbox{endpoint, Tag::replication};
  NcclLauncher nccl{group};
  std::shared_ptr<CodedChunks> coded = std::make_shared<CodedChunks>(fabric.bucket_bytes);
  /// The payload that has left for each peer, and that has come from all of them.
  std::map<int, std::uint64_t> bytes_sent{};
  std::uint64_t bytes_received = 0;
  /// While it is set, nothing is sent. A group's ranks can then count what is still on its way.
  bool muted = false;

  template <class Body>
  void send(int to, Body body) {
    if (!muted) mailbox.send(to, write_message(std::move(body)));
  }
  /// `memory` is kept until the bytes have left.
  void send_payload(int to, ConstBytes bytes, std::shared_ptr<const void> memory) {
    const auto busy = std::make_shared<std::pair<Meter::Use, std::shared_ptr<const void>>>(
        network, std::move(memory));
    mailbox.track(endpoint.send(bytes, to, Tag::fetched), busy);
    network.count({.transfers = 1, .bytes_sent = bytes.size()});
    bytes_sent[to] += bytes.size();
  }
  std::shared_ptr<const Mailbox::Receipt> receive_payload(int from, Bytes bytes,
                                                          std::shared_ptr<const void> memory) {
    network.count({.bytes_received = bytes.size()});
    bytes_received += bytes.size();
    return mailbox.track(endpoint.receive(bytes, from, Tag::fetched), std::move(memory));
  }

  /// The pack with that id, unless it has gone or is none of the peers' business.
  std::shared_ptr<Pack> find_pack(std::uint64_t id) const {
    std::shared_ptr<Pack> pack = local.directory.find(id);
    return pack && terms.store.value_or(pack->store) == pack->store ? pack : nullptr;
  }
  /// Keeps a chunk for other readers, if there can be any.
  void remember(const CodedChunks::Key& key, const std::shared_ptr<Pack>& pack,
                const CodedChunk& chunk) const {
    if (terms.has_many_readers) coded->add(key, pack, chunk);
  }
  /// Chunks start where a kernel can read them.
  std::size_t chunk_bytes() const {
    return std::min(fabric.chunk_bytes, terms.largest_chunk) & -block_alignment;
  }
  /// Whether a fetch from that peer into that replica reads its memory in place.
  bool borrows_from(int peer, std::size_t replica) const {
    return replica == local.host_replica() && members.maps_host_of(peer);
  }
  Queue queue(std::size_t replica) const {
    if (replica == local.host_replica()) return {};
    return local.backend().queue(local.backend().devices()[replica], Lane::background);
  }
  Event record(Queue queue) const { return local.pools->backend_of(queue.device).record(queue); }
};

}  // namespace repliq::detail
