#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <repliq/store.hpp>
#include <repliq/working_copy.hpp>

#include "group/call.hpp"
#include "model/local_state.hpp"
#include "working/arena_storage.hpp"
#include "working/overlaps.hpp"

namespace repliq::detail {

class Buckets;
enum class BucketKind : std::uint8_t;
class Draft;

/// What a WorkingCopy is made of.
class WorkingState : public std::enable_shared_from_this<WorkingState> {
 public:
  /// Where a shard lies.
  struct Placement {
    Shape whole;
    Box box;
  };
  /// An array under all its names.
  struct Buffer {
    std::vector<std::string> names;
    DType dtype;
    Shape shape;
    std::size_t bytes = 0;
    /// Its place in the flat layout, which is the same whoever owns the memory. Each dtype's arrays
    /// lie together there, in their order.
    std::size_t offset = 0;
    Array array{};
    /// Null unless the working copy is sharded. Several buffers may then have one name.
    std::shared_ptr<const Placement> placement{};
    /// The value that it was last pulled or committed as.
    std::optional<ValueId> holds{};
    /// Its position in `overlaps`, if it shares elements with other buffers.
    std::optional<std::size_t> overlap{};
    /// In that case, the part that a reduction takes from this one, so that it takes each once.
    Bytes share{};
  };

  /// `arrays` gives the order of the names, and is empty for shards. Without lent values, it
  /// allocates the flat layout.
  WorkingState(std::shared_ptr<LocalState> local, Device device, std::vector<Buffer> buffers,
               std::vector<NamedArray> arrays);
  ~WorkingState();

  static const std::shared_ptr<WorkingState>& of(const WorkingCopy& copy) noexcept {
    return copy.state_;
  }

  const std::shared_ptr<LocalState> local;
  const Device device;
  std::vector<Buffer> buffers;
  std::vector<NamedArray> arrays;
  std::vector<Overlap> overlaps;
  /// Shared with the watchdog of a queued reduction, which must not keep the arrays alive.
  const std::shared_ptr<std::atomic<bool>> valid = std::make_shared<std::atomic<bool>>(true);
  bool is_sharded = false;
  /// How many reductions and multicasts of it have been started, and not yet waited for.
  std::atomic<int> busy = 0;
  /// Counts the calls that have pulled or committed it.
  std::uint64_t exchanges = 0;

  /// Throws if there is no such name.
  std::size_t buffer_of(std::string_view name) const;
  /// Null if the arrays are lent.
  std::byte* flat() const noexcept { return flat_.data(); }
  /// For each buffer, a text that differs if anything but the values does.
  std::vector<std::string> describe() const;
  std::uint64_t description_hash() const noexcept { return description_hash_; }
  /// Throws unless the values may be read.
  void require_valid() const;
  /// Throws unless the arrays still have their memory.
  void require_arrays() const;
  void require_context(const LocalState& other) const;
  void require_idle() const;
  /// Throws, naming an array, unless a reduction can take them all.
  void require_arithmetic() const;
  bool has_integers() const noexcept { return has_integers_; }
  /// After a call has failed halfway.
  void invalidate() noexcept;
  /// Makes the next pull write every array.
  void forget_origins() noexcept;

  void zero(Stream stream);
  void write_to(Draft& draft, Stream stream, const CommitOptions& options);
  std::vector<Shard> shards() const;
  /// Throws if it is sharded. `action` completes "cannot".
  void require_whole(std::string_view action) const;

  /// Keeps the arrays' memory from reuse until then.
  void hold_until(const Event& event) const noexcept;

  /// Made at the first call with those arguments.
  Buckets& buckets(std::size_t bucket_bytes, BucketKind kind);
  /// For a reduction on the host, kept from one to the next.
  std::shared_ptr<Block> scratch = std::make_shared<Block>();
  /// Keeps its memory, and any that a reduction uses, until the call ends.
  void lend_to(Call& call) const;
  /// After a fatal error: takes the flat layout out of reach of other ranks, and loses its values.
  /// It comes back when the group's quarantine is over.
  void withdraw(Group& group);
  bool is_withdrawn() const noexcept { return in_arena_ && in_arena_->is_withdrawn(); }

 private:
  /// Returns the size of the flat layout.
  std::size_t lay_out();
  void allocate(std::size_t bytes);
  void share_out(const Overlap& overlap);
  std::string describe_place(const Buffer& buffer) const;

  std::map<std::string, std::size_t, std::less<>> index_;
  std::uint64_t description_hash_ = 0;
  bool has_integers_ = false;
  /// Why no reduction can take it, or empty.
  std::string obstacle_;
  /// Counts the calls of forget_origins.
  std::uint64_t times_forgotten_ = 0;
  Bytes flat_;
  /// The storage of the flat layout, if that is in the shared arena.
  std::shared_ptr<ArenaStorage> in_arena_;
  /// The values of the buffers, for as long as a failed transfer may need them.
  std::shared_ptr<std::vector<Array>> memory_ = std::make_shared<std::vector<Array>>();
  std::map<std::pair<std::size_t, BucketKind>, std::shared_ptr<Buckets>> buckets_;
};

}  // namespace repliq::detail
