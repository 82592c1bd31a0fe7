#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "net/mailbox.hpp"
#include "replication/bases.hpp"
#include "replication/fetch/coded_chunks.hpp"
#include "replication/fetch/nccl_launcher.hpp"
#include "replication/messages.hpp"

namespace repliq::detail {

/// What the parts of a replication service share: the fetcher, the server and the stores'
/// histories. Only the service's thread uses it.
struct ServiceContext {
  LocalState& local;
  Group& group;
  Bases& bases;
  const Peers& peers = group.peers();
  Fabric& fabric = group.fabric();
  Mailbox mailbox{group.endpoint(), Tag::replication};
  NcclLauncher nccl{group};
  std::shared_ptr<CodedChunks> coded = std::make_shared<CodedChunks>(fabric.bucket_bytes);
  /// From then on nothing is sent, so that the ranks can count what is still on its way.
  bool closing = false;

  template <class Body>
  void send(int to, Body body) {
    if (!closing) mailbox.send(to, write_message(std::move(body)));
  }
  /// `memory` is kept until the bytes have left.
  void send_payload(int to, ConstBytes bytes, std::shared_ptr<const void> memory) {
    const auto busy = std::make_shared<std::pair<Meter::Use, std::shared_ptr<const void>>>(
        fabric.network, std::move(memory));
    mailbox.track(group.endpoint().send(bytes, to, Tag::fetched), busy);
    fabric.network.count({.transfers = 1, .bytes_sent = bytes.size()});
  }
  std::shared_ptr<const Mailbox::Receipt> receive_payload(int from, Bytes bytes,
                                                          std::shared_ptr<const void> memory) {
    fabric.network.count({.bytes_received = bytes.size()});
    return mailbox.track(group.endpoint().receive(bytes, from, Tag::fetched), std::move(memory));
  }

  bool on_this_node(int rank) const { return peers.node_of()[rank] == peers.node(); }
  /// Keeps a chunk for other readers, if there can be any.
  void remember(const CodedChunks::Key& key, const std::shared_ptr<Pack>& pack,
                const CodedChunk& chunk) const {
    if (group.ranks() > 2) coded->add(key, pack, chunk);
  }
  /// Chunks start where a kernel can read them.
  std::size_t chunk_bytes() const { return fabric.chunk_bytes & -block_alignment; }
  /// How long a relay may be silent before its readers turn to the owner.
  Clock::duration patience() const {
    return std::min<Clock::duration>(Clock::duration(group.timeout()) / 4, std::chrono::seconds(5));
  }
  /// Whether a fetch from that rank into that replica reads its memory in place.
  bool borrows_from(int rank, std::size_t replica) const {
    return replica == local.host_replica() && fabric.shared.others.contains(rank);
  }
  Queue queue(std::size_t replica) const {
    if (replica == local.host_replica()) return {};
    return local.backend().queue(local.backend().devices()[replica], Lane::background);
  }
  Event record(Queue queue) const { return local.pools->backend_of(queue.device).record(queue); }
};

}  // namespace repliq::detail
