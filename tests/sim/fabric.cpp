#include "sim/fabric.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <span>

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>

#include "core/conversion.hpp"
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

bool CollectiveKernel::all_have_begun() {
  for (int rank = 0; rank < ranks_; ++rank) {
    const Fabric::Rank& other = fabric_->ranks[rank];
    if (other.collectives_begun <= number_) return false;
    if (other.recent[number_ % 2] != collective_) {
      phase_ = Phase::stuck;
      Machine::get().violation("NCCL ranks disagree on the kind, size or root of a collective");
      return false;
    }
  }
  return true;
}

bool CollectiveKernel::step() {
  Fabric::Rank& self = fabric_->ranks[rank_];
  if (std::ranges::any_of(std::span(fabric_->ranks).first(ranks_), &Fabric::Rank::aborted))
    return true;
  if (phase_ == Phase::new_kernel) {
    self.recent[number_ % 2] = collective_;
    ++self.collectives_begun;
    phase_ = Phase::meeting;
  }
  if (phase_ == Phase::meeting && all_have_begun()) phase_ = Phase::moving;
  if (phase_ != Phase::moving) return false;
  return collective_.dtype == repliq::DType::u8 ? broadcast() : all_reduce();
}

/// As NCCL does, it rounds 1/n and each step's result to the dtype.
bool CollectiveKernel::all_reduce() {
  using namespace repliq::detail;
  Fabric::Rank& self = fabric_->ranks[rank_];
  const std::span ranks(fabric_->ranks.data(), ranks_);
  const std::size_t chunk = std::min(self.terms.size(), collective_.bytes - moved_);
  const std::uint64_t round = self.terms_added;
  if (self.terms_offered == round) {
    if (std::ranges::any_of(ranks, [&](const auto& rank) { return rank.terms_added < round; }))
      return false;
    std::memcpy(self.terms.data(), source_ + moved_, chunk);
    ++self.terms_offered;
  }
  if (std::ranges::any_of(ranks, [&](const auto& rank) { return rank.terms_offered <= round; }))
    return false;
  with_type(collective_.dtype, [&]<class T>(T) {
    const auto rounded = [](double value) { return number_cast<double>(number_cast<T>(value)); };
    for (std::size_t at = 0; at < chunk / sizeof(T); ++at) {
      double sum = -0.0;
      for (const Fabric::Rank& rank : ranks)
        sum = rounded(sum + number_cast<double>(reinterpret_cast<const T*>(rank.terms.data())[at]));
      reinterpret_cast<T*>(target_ + moved_)[at] = number_cast<T>(sum);
    }
  });
  ++self.terms_added;
  moved_ += chunk;
  return moved_ == collective_.bytes;
}

bool CollectiveKernel::broadcast() {
  Fabric::Rank& self = fabric_->ranks[rank_];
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
  if (sender.addressee != (sends_ ? 0 : receiver_ + 1))
    return fabric_->ranks[sends_ ? receiver_ : sender_].aborted;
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
