#include "group/notices.hpp"

#include "core/backoff.hpp"

namespace repliq::detail {

Message Notice::write() const {
  // Short enough for MPI to send eagerly, so that it arrives even if its sender then exits.
  constexpr std::size_t longest_text = 2000;
  MessageWriter writer;
  writer.put(kind).put(call).put(idle.count()).put(code);
  return writer.put_text(std::string_view(text).substr(0, longest_text)).take();
}

Notice Notice::read(MessageReader reader) {
  return {.kind = reader.get<Kind>(),
          .call = reader.get<std::uint64_t>(),
          .idle = std::chrono::milliseconds(reader.get<std::chrono::milliseconds::rep>()),
          .code = reader.get<ErrorCode>(),
          .text = std::string(reader.get_text())};
}

void report_to_others(Mailbox& notices, const FatalError& failure) {
  notices.send_to_others(
      Notice{.kind = Notice::Kind::fatal, .code = failure.code(), .text = failure.what()}.write());
  const Clock::time_point start = Clock::now();
  while (!notices.quiet() && Clock::now() - start < std::chrono::milliseconds(200)) {
    if (!notices.advance()) back_off(Clock::now() - start);
  }
}

}  // namespace repliq::detail
