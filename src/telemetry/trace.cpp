#include "telemetry/trace.hpp"

#include <array>
#include <iterator>
#include <map>

#include <rapidjson/stringbuffer.h>
#include <rapidjson/writer.h>
#include <unistd.h>

#include "core/text.hpp"

namespace repliq::detail {
namespace {

/// The newest are kept, as the end of a long job is what explains how it ended.
constexpr std::size_t most_entries = 1'000'000;

std::string json_string(std::string_view text) {
  const std::string valid = as_utf8(text);
  rapidjson::StringBuffer buffer;
  rapidjson::Writer(buffer).String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
  return {buffer.GetString(), buffer.GetSize()};
}

}  // namespace

void Trace::add(Kind kind, std::string_view name, Clock::time_point start) noexcept try {
  thread_local const int thread = gettid();
  Entry entry{std::string(name), start, Clock::now(), thread, kind};
  const std::lock_guard lock(mutex_);
  if (entries_.size() == most_entries) entries_.pop_front();
  entries_.push_back(std::move(entry));
} catch (const std::bad_alloc&) {
  // The job matters more than its trace.
}

std::string Trace::json_events(int rank, std::string_view host) const {
  const auto microseconds = [](Clock::duration time) {
    return std::chrono::duration<double, std::micro>(time).count();
  };
  // Viewers keep process 0 for the kernel.
  const int process = rank + 1;
  std::string json =
      fmt::format(R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":{}}}}})", process,
                  json_string(fmt::format("rank {} on {}", rank, host)));
  const std::lock_guard lock(mutex_);
  // Threads of ranks in different containers may have one id, which a viewer would take for one.
  std::map<int, int> threads;
  for (std::size_t id = 0; const auto& [name, start, end, thread, kind] : entries_) {
    constexpr int threads_per_rank = 1000;
    const int number = threads.try_emplace(thread, threads.size()).first->second;
    constexpr std::array categories{"collective", "local", "wait", "transport"};
    const std::string opening = fmt::format(
        ",\n"
        R"({{"name":{},"cat":"{}","pid":{},"tid":{})",
        json_string(kind == Kind::wait ? "waiting for " + name : name),
        categories[static_cast<std::size_t>(kind)], process, process * threads_per_rank + number);
    const auto out = std::back_inserter(json);
    if (kind != Kind::transport) {
      fmt::format_to(out, R"({},"ph":"X","ts":{:.3f},"dur":{:.3f}}})", opening,
                     microseconds(start - *origin_), microseconds(end - start));
      continue;
    }
    ++id;
    for (const auto& [phase, time] : {std::pair('b', start), std::pair('e', end)}) {
      fmt::format_to(out, R"({},"ph":"{}","id2":{{"local":"{:#x}"}},"ts":{:.3f}}})", opening, phase,
                     id, microseconds(time - *origin_));
    }
  }
  return json;
}

}  // namespace repliq::detail
