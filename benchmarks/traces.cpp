// Replays recorded allocations on repliq's allocator, over addresses with no memory behind them.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <unordered_map>

#include <repliq/options.hpp>

#include "core/fail.hpp"
#include "core/units.hpp"
#include "harness.hpp"
#include "memory/caching_allocator.hpp"

namespace bench {
namespace {

using namespace repliq::detail;
namespace fs = std::filesystem;

/// Grows in the steps of a GPU's virtual memory.
class Addresses final : public Upstream {
  std::span<std::byte> reserve() override {
    constexpr std::uintptr_t size = std::uintptr_t{1} << 43;
    return {reinterpret_cast<std::byte*>(size), size};  // NOLINT(performance-no-int-to-ptr)
  }
  std::size_t granularity() const override { return 2 * mib; }
  std::byte* map(std::byte* at, std::size_t /*bytes*/) override { return at; }
  void unmap(std::byte* /*at*/, std::size_t /*bytes*/) noexcept override {}
};

class Replay {
 public:
  /// One line: "alloc,ID,BYTES" or "free,ID".
  void step(std::string line) {
    std::ranges::replace(line, ',', ' ');
    std::istringstream fields(line);
    std::string action;
    std::string id;
    std::string size;
    if (!(fields >> action) || action.ends_with("action")) return;
    fields >> id >> size;
    if (action == "alloc") return allocate(id, repliq::parse_size(size));
    if (action != "free")
      reject("{} is neither alloc nor free; a trace is CSV in UTF-8", quote(action));
    const auto block = live_.extract(id);
    if (!block) reject("block {} is not live", quote(id));
    allocator_.deallocate_raw(block.mapped().first, nullptr);
    live_bytes_ -= block.mapped().second;
  }

  double peak_live_mib() const { return static_cast<double>(peak_bytes_) / mib; }
  double peak_reserved_mib() {
    return static_cast<double>(allocator_.stats().peak_reserved_bytes) / mib;
  }

 private:
  void allocate(const std::string& id, std::size_t bytes) {
    if (!live_.try_emplace(id, allocator_.allocate_raw(bytes, {}), bytes).second) {
      reject("block {} is live already", quote(id));
    }
    peak_bytes_ = std::max(peak_bytes_, live_bytes_ += bytes);
  }

  CachingAllocator allocator_{{"a trace's addresses", std::make_unique<Addresses>()}};
  std::unordered_map<std::string, std::pair<void*, std::size_t>> live_;
  std::size_t live_bytes_ = 0;
  std::size_t peak_bytes_ = 0;
};

void replay(const fs::path& path) {
  Replay replay;
  std::ifstream file(path);
  std::size_t number = 0;
  try {
    if (!file) reject("{}", system_error_text());
    for (std::string line; std::getline(file, line);) {
      ++number;
      replay.step(line);
    }
    if (replay.peak_live_mib() == 0) reject("it allocates nothing");
  } catch (const std::exception& error) {
    reject("{}, line {}: {}", quote(path.native()), number, error.what());
  }
  report({"trace." + path.stem().native(), replay.peak_reserved_mib(), replay.peak_live_mib(),
          "peak live bytes, as asked for", "MiB"});
}

void replay_folder(const fs::path& folder) {
  std::set<fs::path> traces;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (entry.extension() == ".csv" && !entry.filename().native().starts_with('.'))
      traces.insert(entry);
  }
  if (traces.empty()) reject("{} has no .csv file", quote(folder.native()));
  for (const fs::path& trace : traces) replay(trace);
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  const char* folder = argc > 2 ? argv[2] : ".";
  return bench::run_case(argc, argv, {{"replay", [&] { bench::replay_folder(folder); }}});
}
