#include "core/settings.hpp"

#include <algorithm>
#include <optional>

#include <fmt/format.h>
#include <sched.h>
#include <strings.h>

#include "core/cgroups.hpp"
#include "core/fail.hpp"
#include "core/variables.hpp"

namespace repliq::detail {
namespace {

constexpr int most_devices = 64;

/// `words` name the enumerators, in order.
template <class Enum>
auto one_of(std::vector<const char*> words) {
  return [words = std::move(words)](const char* text) {
    for (std::size_t i = 0; i < words.size(); ++i) {
      if (strcasecmp(text, words[i]) == 0) return static_cast<Enum>(i);
    }
    reject("{} is not one of {}", quote(text), fmt::join(words, ", "));
  };
}

int default_threads() {
  constexpr int most = 16;
  cpu_set_t cores;
  // It fails if there are too many cores for the set.
  const int allowed = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : most;
  return std::min({allowed, most, Cgroups::own().cpu_quota()});
}

auto size_within(std::size_t least, std::size_t most) {
  return [=](std::size_t bytes) {
    if (bytes < least || bytes > most) {
      reject("{} is not between {} and {}", format_size(bytes), format_size(least),
             format_size(most));
    }
    return bytes;
  };
}

std::chrono::milliseconds checked_stall_warning(std::chrono::milliseconds time) {
  if (time.count() <= 0) reject("the time before a stall warning must be positive");
  return std::min(time, longest_duration);
}

LogLevel parse_log_level(const char* text) {
  if (strcasecmp(text, "warning") == 0) return LogLevel::warn;  // As the lines themselves say.
  return one_of<LogLevel>({"debug", "info", "warn", "error", "off"})(text);
}

int checked_threads(int threads) {
  if (threads < 1 || threads > 256) reject("{} is not between 1 and 256", threads);
  return threads;
}

}  // namespace

DeviceRequest parse_devices(std::string_view text) {
  using Kind = DeviceRequest::Kind;
  if (text == "auto") return {};
  if (text == "host") return {.kind = Kind::host};
  if (text == "cuda") return {.kind = Kind::cuda};
  if (text.starts_with("host:")) {
    const int count = to_int(text.substr(5)).value_or(0);
    if (count >= 1 && count <= most_devices) return {.kind = Kind::host, .host_devices = count};
  }
  if (text.starts_with("cuda:")) {
    DeviceRequest request{.kind = Kind::cuda};
    for (std::string_view rest = text.substr(5); request.ordinals.size() < most_devices;) {
      const std::size_t comma = rest.find(',');
      request.ordinals.push_back(to_int(rest.substr(0, comma)).value_or(-1));
      if (request.ordinals.back() < 0) break;
      if (comma == std::string_view::npos) return request;
      rest.remove_prefix(comma + 1);
    }
  }
  reject("unknown device {}: use auto, host, host:N, cuda or cuda:0,1,... with 1 to {} devices",
         quote(text), most_devices);
}

Settings resolve(const Options& options) {
  Settings settings;
  settings.threads = default_threads();
  choose(settings.devices, options.devices, "REPLIQ_DEVICES", as_text, parse_devices);
  if (settings.devices.kind == DeviceRequest::Kind::automatic && options.one_gpu) {
    if (options.preferred_gpu.value_or(0) < 0) reject("option preferred_gpu: it is negative");
    settings.devices.one_gpu = true;
    settings.devices.preferred_gpu = options.preferred_gpu;
  }
  choose(settings.timeout, options.timeout, "REPLIQ_TIMEOUT", parse_duration, checked_timeout);
  settings.stall_warning =
      std::min(settings.stall_warning, settings.timeout - settings.timeout / 2);
  choose(settings.stall_warning, options.stall_warning, "REPLIQ_STALL_WARNING", parse_duration,
         checked_stall_warning);
  choose(settings.nccl, options.nccl, "REPLIQ_NCCL", parse_switch);
  choose(settings.nccl_fetch, options.nccl_fetch, "REPLIQ_NCCL_FETCH", parse_switch);
  choose(settings.deltas, options.deltas, "REPLIQ_DELTAS",
         one_of<Deltas>({"off", "auto", "always"}));
  choose(settings.shared_memory, options.shared_memory, "REPLIQ_SHARED_MEMORY", parse_switch);
  // MPI counts are ints.
  choose(settings.chunk_bytes, options.chunk_bytes, "REPLIQ_CHUNK_BYTES", parse_size,
         size_within(256, gib));
  choose(settings.bucket_bytes, options.bucket_bytes, "REPLIQ_BUCKET_BYTES", parse_size,
         size_within(256, 64 * gib));
  choose(settings.threads, options.threads, "REPLIQ_THREADS", parse_count, checked_threads);
  choose(settings.log_level, options.log_level, "REPLIQ_LOG_LEVEL", parse_log_level);
  choose(settings.trace, options.trace, "REPLIQ_TRACE", as_text);

  choose(settings.allocator, options.allocator, "REPLIQ_ALLOCATOR",
         one_of<AllocatorMode>({"direct", "cache_host", "cache_all"}));
  choose(settings.memory_limit, options.memory_limit, "REPLIQ_MEMORY_LIMIT", parse_size);
  choose(settings.cache_limit, options.cache_limit, "REPLIQ_CACHE_LIMIT", parse_size);
  choose(settings.host_cache_limit, options.host_cache_limit, "REPLIQ_HOST_CACHE_LIMIT",
         parse_size);
  choose(settings.largest_cached_block, options.largest_cached_block, "REPLIQ_LARGEST_CACHED_BLOCK",
         parse_size);
  choose(settings.preallocate, options.preallocate, "REPLIQ_PREALLOCATE", parse_size);
  choose(settings.sub_tensor_cache, options.sub_tensor_cache, "REPLIQ_SUB_TENSOR_CACHE",
         parse_size);
  choose(settings.reclaim.every, options.reclaim_every, "REPLIQ_RECLAIM_EVERY", parse_count);
  choose(settings.reclaim.window, options.reclaim_window, "REPLIQ_RECLAIM_WINDOW", parse_duration);
  choose(settings.reclaim.period, options.reclaim_period, "REPLIQ_RECLAIM_PERIOD", parse_duration);
  choose(settings.workspace_debug, options.workspace_debug, "REPLIQ_WORKSPACE_DEBUG",
         one_of<WorkspaceDebug>({"off", "spill", "bypass"}));
  return settings;
}

}  // namespace repliq::detail
