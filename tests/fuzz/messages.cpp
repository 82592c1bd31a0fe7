// An input is what one replication service might send to another.

#include "replication/messages.hpp"

#include "fuzz/fuzz.hpp"

namespace repliq::fuzz {

void run(std::string_view input) {
  using namespace detail;
  const MessageBody body =
      read_message(Message(input), {.ranks = 3, .devices = 2, .chunk_bytes = 4096});
  if (const FetchRequest* request = body.AsFetchRequest();
      request != nullptr && request->path == Path::network)
    require(total_bytes(request->parts) <= 4096, "a request fits a chunk");
  if (const FetchRequest* request = body.AsFetchRequest()) {
    for (const auto& [part, cut] : cuts_of(*request))
      require(!cut.is_sound(4096) || cut.offset + cut.bytes() <= 4096, "a sound cut fits its pack");
  }
  if (const FetchReply* reply = body.AsFetchReply()) {
    check_reply(*reply, {{}, 1, Path::network, false, 0, {{1, 0, 256, no_pack}, {2, 0, 512, 3}}});
    for (const ServedPart& part : reply->parts)
      require(part.bytes() == 0 || part.offset() + part.bytes() <= 768, "a reply fits its room");
  }
}

}  // namespace repliq::fuzz
