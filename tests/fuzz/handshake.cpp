// An input is what a peer might send as a card, a hello or a reply.

#include "net/tcp/handshake.hpp"

#include "fuzz/fuzz.hpp"

namespace repliq::fuzz {

void run(std::string_view input) {
  using namespace detail;
  const auto decodes_for_good = [&]<class Table>(Table table) {
    table = decode<Table>(Message(input.substr(1)), largest_hello);
    const Message text = encode(table);
    require(encode(decode<Table>(text, largest_reply)) == text, "what was decoded can be sent on");
  };
  if (input.empty()) return;
  if (input[0] % 3 == 0) return decodes_for_good(Card{});
  input[0] % 3 == 1 ? decodes_for_good(Hello{}) : decodes_for_good(Reply{});
}

}  // namespace repliq::fuzz
