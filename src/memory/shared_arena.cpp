#include "memory/shared_arena.hpp"

#include <algorithm>
#include <cerrno>
#include <fstream>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/fail.hpp"
#include "core/parallel_for.hpp"
#include "memory/span_list.hpp"

namespace repliq::detail {
namespace {

constexpr std::size_t payload_per_counter_byte = block_alignment / sizeof(std::uint32_t);
constexpr int advise_collapse = 25;  // MADV_COLLAPSE, from Linux 6.1.

constexpr std::size_t file_bytes(std::size_t capacity) {
  return capacity + capacity / payload_per_counter_byte +
         capacity / huge_page_bytes * PagePins::bytes_per_page;
}

[[noreturn]] void fail_with_errno(std::string_view action) {
  fail(ErrorCode::other, "cannot {} shared memory: {}", action, system_error_text());
}

std::ptrdiff_t most_mappings() {
  std::ptrdiff_t count = 65530;
  std::ifstream("/proc/sys/vm/max_map_count") >> count;
  return count;
}

}  // namespace

class SharedArena::Pages final : public Upstream {
 public:
  Pages(std::shared_ptr<SharedArena> arena, int threads)
      : arena_(std::move(arena)), threads_(threads) {}

  std::span<std::byte> reserve() override { return {arena_->range_.data(), arena_->capacity_}; }
  std::size_t granularity() const override { return huge_page_bytes; }
  std::size_t available() const override { return available_host_bytes(); }

  // Zeroing fresh pages is half of a cold load. A second map of one costs next to nothing.
  void anticipate(std::byte* at, std::size_t bytes) noexcept override {
    constexpr std::size_t pages_per_thread = 4;
    const std::size_t pages = bytes / huge_page_bytes;
    const std::size_t threads = std::min<std::size_t>(threads_, pages / pages_per_thread);
    if (threads < 2) return;
    std::atomic<bool> failed = false;
    parallel_for(pages, threads, [&](std::size_t page) {
      if (!failed && map(at + page * huge_page_bytes, huge_page_bytes) == nullptr) failed = true;
    });
    if (failed) unmap(at, bytes);
  }

  // Pages are claimed here, where a shortage is an error and not a SIGBUS. One huge page spares
  // every reader 511 faults; the kernel makes one only around a page that exists.
  std::byte* map(std::byte* at, std::size_t bytes) override {
    if (!change(0, at, 1)) return nullptr;
    if (madvise(at, bytes, advise_collapse) == 0 || change(0, at, bytes)) return at;
    unmap(at, bytes);
    return nullptr;
  }
  void unmap(std::byte* at, std::size_t bytes) noexcept override {
    if (home_.is_forked()) return;  // The pages are still the parent's.
    arena_->pins_.retire(arena_->offset_of(at), bytes);
    change(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, at, bytes);
  }

 private:
  bool change(int mode, const std::byte* at, std::size_t bytes) const noexcept {
    return TEMP_FAILURE_RETRY(fallocate(arena_->descriptor(), mode,
                                        static_cast<off_t>(arena_->offset_of(at)),
                                        static_cast<off_t>(bytes))) == 0;
  }

  std::shared_ptr<SharedArena> arena_;
  int threads_;
  HomeProcess home_;
};

class SharedArena::Returned final : public Completion {
 public:
  // The allocator that holds this event also holds the arena.
  Returned(const SharedArena& arena, std::size_t offset) : arena_(arena), offset_(offset) {}
  bool done() const override {
    return arena_.borrowers(offset_).load(std::memory_order_acquire) == 0 &&
           !(arena_.has_locks_ && BlockLocks::is_locked(arena_.descriptor(), offset_));
  }
  void wait() const override {}

 private:
  const SharedArena& arena_;
  std::size_t offset_;
};

std::shared_ptr<SharedArena> SharedArena::create(std::size_t node_ranks) {
  const std::size_t capacity = growable_range_bytes(2 * node_ranks);
  // Passing this limit would raise SIGXFSZ.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < file_bytes(capacity)) {
    fail(ErrorCode::other, "`ulimit -f` is too low for shared memory");
  }
  Descriptor file(memfd_create("repliq", MFD_CLOEXEC));
  if (!file || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(file_bytes(capacity))) != 0) {
    fail_with_errno("create");
  }
  return std::shared_ptr<SharedArena>(new SharedArena(std::move(file), capacity, true));
}

std::shared_ptr<SharedArena> SharedArena::open(Descriptor file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0) fail_with_errno("open");
  const std::size_t capacity =
      static_cast<std::size_t>(status.st_size) / file_bytes(huge_page_bytes) * huge_page_bytes;
  return std::shared_ptr<SharedArena>(new SharedArena(std::move(file), capacity, false));
}

SharedArena::SharedArena(Descriptor file, std::size_t capacity, bool is_own)
    : file_(std::move(file)),
      capacity_(capacity),
      is_own_(is_own),
      range_(round_up(file_bytes(capacity), huge_page_bytes)),
      twin_(capacity),
      pins_((is_own ? range_ : twin_).data(),
            reinterpret_cast<std::uint32_t*>(range_.data() + capacity +
                                             capacity / payload_per_counter_byte)) {
  const auto map = [&](const AddressRange& range, std::size_t from, std::size_t to, bool writes) {
    if (!mappings_.emplace_back(map_shared(range.bytes().subspan(from, to - from), file_.get(),
                                           from, writes ? PROT_READ | PROT_WRITE : PROT_READ))) {
      fail_with_errno("map");
    }
  };
  map(range_, 0, capacity, is_own);
  map(range_, capacity, file_bytes(capacity), true);
  map(twin_, 0, capacity, !is_own);
}

std::shared_ptr<std::byte> SharedArena::map_privately(std::span<const std::byte> bytes) const {
  static std::atomic<std::ptrdiff_t> mappings_left = most_mappings() / 2;
  if (mappings_left <= 0) return nullptr;
  const std::size_t offset = offset_of(bytes.data());
  // Where it covers whole huge pages, and is aligned like them, one fault maps each.
  const std::size_t lead = offset % huge_page_bytes;
  const auto range = std::make_shared<AddressRange>(round_up(lead + bytes.size(), huge_page_bytes));
  if (mmap(range->data(), range->bytes().size(), PROT_READ | PROT_WRITE,
           MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED, file_.get(),
           static_cast<off_t>(offset - lead)) == MAP_FAILED)
    return nullptr;
  --mappings_left;
  return {range->data() + lead, [range](auto*) { ++mappings_left; }};
}

void SharedArena::withdraw(std::span<std::byte> pages) noexcept {
  static_cast<void>(mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0));
}

bool SharedArena::restore(std::span<std::byte> pages, bool keeps_values) const noexcept {
  const auto offset = static_cast<off_t>(offset_of(pages.data()));
  for (std::size_t at = 0; keeps_values && at < pages.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(pwrite(
        descriptor(), pages.data() + at, pages.size() - at, offset + static_cast<off_t>(at)));
    if (count <= 0) return false;
    at += count;
  }
  return mmap(pages.data(), pages.size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
              descriptor(), offset) != MAP_FAILED;
}

std::unique_ptr<Upstream> SharedArena::upstream(int threads) {
  return std::make_unique<Pages>(shared_from_this(), threads);
}

Event SharedArena::returned(const std::byte* block) {
  const Returned event(*this, offset_of(block));
  return event.done() ? nullptr : std::make_shared<Returned>(event);
}

std::shared_ptr<std::byte> SharedArena::borrow(std::size_t offset, std::size_t bytes) {
  if (has_locks_) return borrow_with_lock(offset, bytes);
  std::shared_ptr<std::byte> loan = accept(offset, bytes);
  lend(offset);
  return loan;
}

void SharedArena::require_inside(std::size_t offset, std::size_t bytes) const {
  if (offset >= capacity_ || bytes > capacity_ - offset || offset % block_alignment != 0)
    fail(ErrorCode::transport, "a block lies outside its rank's shared memory");
}

std::shared_ptr<std::byte> SharedArena::accept(std::size_t offset, std::size_t bytes) {
  require_inside(offset, bytes);
  if (has_locks_) {
    std::shared_ptr<std::byte> loan = borrow_with_lock(offset, bytes);
    borrowers(offset).fetch_sub(1, std::memory_order_release);
    return loan;
  }
  // A forked child, such as a data loader, must not return its parent's loan.
  return {range_.data() + offset,
          [arena = shared_from_this(), offset, home = HomeProcess()](auto*) {
            if (!home.is_forked()) arena->borrowers(offset).fetch_sub(1, std::memory_order_release);
          }};
}

std::unique_ptr<BlockLocks> SharedArena::new_locks() {
  has_locks_ = true;
  return std::make_unique<BlockLocks>(descriptor());
}

std::shared_ptr<std::byte> SharedArena::borrow_with_lock(std::size_t offset, std::size_t bytes) {
  require_inside(offset, bytes);
  std::call_once(locks_made_, [&] { own_locks_ = new_locks(); });
  own_locks_->lock(offset, bytes);
  return {range_.data() + offset,
          [arena = shared_from_this(), offset, bytes, home = HomeProcess()](auto*) {
            if (!home.is_forked()) arena->own_locks_->unlock(offset, bytes);
          }};
}

bool SharedArena::is_in(int file) const noexcept {
  struct stat own {};
  struct stat other {};
  return fstat(descriptor(), &own) == 0 && fstat(file, &other) == 0 && own.st_dev == other.st_dev &&
         own.st_ino == other.st_ino;
}

std::atomic_ref<std::uint32_t> SharedArena::borrowers(std::size_t offset) const noexcept {
  auto* counters = reinterpret_cast<std::uint32_t*>(range_.data() + capacity_);
  return std::atomic_ref(counters[offset / block_alignment]);
}

}  // namespace repliq::detail
