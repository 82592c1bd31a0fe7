#include "sim/fabric.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>

#include "core/unique_handle.hpp"
#include "sim/machine.hpp"

namespace sim {

using repliq::detail::Descriptor;

std::string Fabric::create() {
  std::string path = std::filesystem::temp_directory_path() / "sim-nccl-XXXXXX";
  const Descriptor file(mkstemp(path.data()));
  if (!file || ftruncate(file.get(), sizeof(Fabric)) != 0) throw Status{ncclSystemError};
  return path;
}

std::shared_ptr<Fabric> Fabric::open(const std::string& path) {
  const Descriptor file(::open(path.c_str(), O_RDWR));
  void* pages = mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (pages == MAP_FAILED) return nullptr;
  return {static_cast<Fabric*>(pages), [](Fabric* fabric) { munmap(fabric, sizeof(Fabric)); }};
}

bool BroadcastKernel::all_have_begun() {
  for (int rank = 0; rank < ranks_; ++rank) {
    const Fabric::Rank& other = fabric_->ranks[rank];
    if (other.collectives_begun <= number_) return false;
    const Fabric::Collective theirs = other.recent[number_ % 2];
    if (theirs.bytes != collective_.bytes || theirs.root != collective_.root) {
      phase_ = Phase::stuck;
      Machine::get().violation("NCCL ranks disagree on the size or root of a collective");
      return false;
    }
  }
  return true;
}

bool BroadcastKernel::step() {
  Fabric::Rank& self = fabric_->ranks[rank_];
  if (phase_ == Phase::new_kernel) {
    self.recent[number_ % 2] = collective_;
    ++self.collectives_begun;
    phase_ = Phase::meeting;
  }
  if (phase_ == Phase::meeting && all_have_begun()) phase_ = Phase::moving;
  if (phase_ != Phase::moving) return false;

  const std::size_t chunk = std::min(Fabric::slot_bytes, collective_.bytes - moved_);
  const std::uint64_t offered = fabric_->chunks_offered;
  if (rank_ == collective_.root) {
    if (std::any_of(fabric_->ranks.begin(), fabric_->ranks.begin() + ranks_,
                    [&](const Fabric::Rank& rank) { return rank.chunks_taken < offered; })) {
      return false;
    }
    std::memcpy(fabric_->slot.data(), source_ + moved_, chunk);
    ++fabric_->chunks_offered;
  } else if (self.chunks_taken == offered) {
    return false;
  }
  if (target_ != source_) std::memcpy(target_ + moved_, fabric_->slot.data(), chunk);
  ++self.chunks_taken;
  moved_ += chunk;
  return moved_ == collective_.bytes;
}

bool TransferKernel::step() {
  Fabric::Rank& sender = fabric_->ranks[sender_];
  if (sender.addressee != (sends_ ? 0 : receiver_ + 1)) return false;
  if (moved_ == bytes_) return true;
  const std::size_t chunk = std::min(sender.outbox.size(), bytes_ - moved_);
  if (sends_) {
    std::memcpy(sender.outbox.data(), buffer_ + moved_, chunk);
    sender.send_bytes = bytes_;
  } else {
    if (sender.send_bytes != bytes_)
      Machine::get().violation("an NCCL send and its receive differ in size");
    std::memcpy(buffer_ + moved_, sender.outbox.data(), chunk);
  }
  sender.addressee = sends_ ? receiver_ + 1 : 0;
  moved_ += chunk;
  return !sends_ && moved_ == bytes_;
}

}  // namespace sim
