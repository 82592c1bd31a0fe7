#include "group/timeline.hpp"

#include <array>
#include <fstream>

#include "group/call.hpp"

namespace repliq::detail {
namespace {

std::string cannot_write(const std::filesystem::path& path) {
  return fmt::format("cannot write the trace {}: {}", quote(path.native()), system_error_text());
}

}  // namespace

void Timeline::open(Call& call, const std::string& path) {
  call.attempt([&] {
    if (call.rank() != 0 || path.empty()) return;
    path_ = std::filesystem::absolute(path);
    // An earlier job's trace must not pass for this one's.
    if (!(std::ofstream(path_) << "[]\n" << std::flush))
      fail(ErrorCode::file, "{}", cannot_write(path_));
  });
  if (call.agree(path_.empty() ? 0 : 1) == 0) return;
  path_ = call.broadcast(path_, 0);
  std::error_code absent;
  std::filesystem::remove(own_path(), absent);

  // Nodes leave a barrier within a latency of each other, and the ranks of one share its clock.
  call.agree();
  const std::vector<Message> times =
      call.all_gather(MessageWriter().put(Clock::now().time_since_epoch().count()).take());
  MessageReader node_time(times[peers_.node_ranks().front()]);
  trace_.start(Clock::time_point(Clock::duration(node_time.get<Clock::rep>())));
}

void Timeline::write(Call& call) const {
  if (!trace_.on()) return;
  if (call.rank() != 0) return call.send(own_events(), std::array{0});
  std::ofstream file(path_);
  file << "[\n" << own_events();
  for (int rank = 1; rank < call.ranks(); ++rank) {
    file << ",\n" << call.receive(rank);
    call.keep_alive();
  }
  if (!(file << "\n]\n" << std::flush)) log_.error(cannot_write(path_));
}

void Timeline::write_own_part() const noexcept try {
  if (!trace_.on() || path_.empty()) return;
  const std::filesystem::path path = own_path();
  if (!(std::ofstream(path) << "[\n" << own_events() << "\n]\n" << std::flush))
    log_.error(cannot_write(path));
} catch (const std::exception& error) {
  log_.error(error.what());
}

std::filesystem::path Timeline::own_path() const {
  return std::filesystem::path(path_).replace_extension(
      fmt::format(".rank{}{}", peers_.rank(), path_.extension().native()));
}

std::string Timeline::own_events() const {
  return trace_.json_events(peers_.rank(), peers_.host_name(peers_.rank()));
}

}  // namespace repliq::detail
