// An input is what a peer might send as a heartbeat, to a member and to an applicant.

#include "net/membership/heartbeat.hpp"

#include "fuzz/fuzz.hpp"
#include "net/membership/agreement.hpp"

namespace repliq::fuzz {

void run(std::string_view input) {
  using namespace detail;
  const Member sender{2};
  const Heartbeat heartbeat = read_heartbeat(Message(input), sender);
  require(read_heartbeat(write_heartbeat(heartbeat), sender).standpoint == heartbeat.standpoint,
          "what was decoded can be sent on");
  if (!heartbeat.standpoint) return;
  for (const ProcessId self : {1, 4}) {
    Agreement agreement({self}, {.epoch = 1, .members = {{1}, sender, {3}}});
    agreement.hear(*heartbeat.standpoint);
    agreement.note_closed(3);
    agreement.tick();
    require(agreement.standing() != Agreement::Standing::member || agreement.view().has(self),
            "a member is in its own view");
  }
}

}  // namespace repliq::fuzz
