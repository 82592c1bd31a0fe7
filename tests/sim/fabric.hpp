#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include <repliq/dtype.hpp>

namespace sim {

/// What the ranks of one simulated communicator share, in a mapped file.
struct Fabric {
  static constexpr int most_ranks = 32;
  static constexpr std::size_t slot_bytes = std::size_t{4} << 20;

  struct Collective {
    std::size_t bytes;
    int root;
    /// For an all-reduce, which has no root.
    repliq::DType dtype = repliq::DType::u8;

    friend bool operator==(const Collective&, const Collective&) = default;
  };
  struct Rank {
    /// A hash of its host and GPU. Zero until it has joined.
    std::atomic<std::size_t> place;
    std::atomic<bool> asked_to_reduce;
    /// An aborted kernel runs to its end without moving data, so its peers may finish too.
    std::atomic<bool> aborted;
    std::atomic<std::uint64_t> collectives_begun;
    /// No rank can be two collectives ahead of another.
    std::array<Collective, 2> recent;
    std::atomic<std::uint64_t> chunks_taken;
    /// One more than the rank that the chunk in `outbox` is for, or 0, and the size of its send.
    std::atomic<int> addressee;
    std::size_t send_bytes;
    std::array<std::byte, 256 << 10> outbox;
    /// Its chunk of an all-reduce, and how many of those it has offered and added up.
    alignas(8) std::array<std::byte, 256 << 10> terms;
    std::atomic<std::uint64_t> terms_offered;
    std::atomic<std::uint64_t> terms_added;
  };

  std::array<Rank, most_ranks> ranks;
  std::atomic<std::uint64_t> chunks_offered;
  std::array<std::byte, slot_bytes> slot;

  /// Returns the path of a new one.
  static std::string create();
  /// Null if it has gone.
  static std::shared_ptr<Fabric> open(const std::string& path);
};

/// One rank's part in a broadcast or an all-reduce. No byte moves until all ranks have begun the
/// same one.
class CollectiveKernel {
 public:
  CollectiveKernel(std::shared_ptr<Fabric> fabric, int rank, int ranks, std::uint64_t number,
                   Fabric::Collective collective, const std::byte* source, std::byte* target)
      : fabric_(std::move(fabric)),
        rank_(rank),
        ranks_(ranks),
        number_(number),
        collective_(collective),
        source_(source),
        target_(target) {}

  /// Does what it can without waiting, and says whether it has finished.
  bool step();

 private:
  bool all_have_begun();
  bool broadcast();
  bool all_reduce();

  std::shared_ptr<Fabric> fabric_;
  int rank_;
  int ranks_;
  std::uint64_t number_;
  Fabric::Collective collective_;
  const std::byte* source_;
  std::byte* target_;
  enum class Phase { new_kernel, meeting, moving, stuck } phase_ = Phase::new_kernel;
  std::size_t moved_ = 0;
};

/// One side of a send. Neither finishes before the other has begun.
class TransferKernel {
 public:
  TransferKernel(std::shared_ptr<Fabric> fabric, int sender, int receiver, bool sends,
                 std::byte* buffer, std::size_t bytes)
      : fabric_(std::move(fabric)),
        sender_(sender),
        receiver_(receiver),
        sends_(sends),
        buffer_(buffer),
        bytes_(bytes) {}

  bool step();

 private:
  std::shared_ptr<Fabric> fabric_;
  int sender_;
  int receiver_;
  bool sends_;
  std::byte* buffer_;
  std::size_t bytes_;
  std::size_t moved_ = 0;
};

}  // namespace sim
