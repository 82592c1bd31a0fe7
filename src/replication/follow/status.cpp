#include "replication/follow/status.hpp"

#include <algorithm>

#include <status_generated.h>

#include "core/schema.hpp"

namespace repliq::detail {

Message write_status(const ServerStatus& status) {
  flatbuffers::FlatBufferBuilder builder;
  std::vector<flatbuffers::Offset<schema::FollowerRecord>> followers;
  for (const FollowerStatus& each : status.followers) {
    followers.push_back(schema::CreateFollowerRecord(
        builder, each.id, builder.CreateString(each.name), each.version, each.fetched_version,
        each.pins, each.bytes_from_server, each.bytes_received, each.bytes_relayed,
        each.seconds_silent));
  }
  builder.Finish(schema::CreateStatusRecord(
      builder, builder.CreateString(status.store), builder.CreateString(status.address),
      status.version, status.arrays, status.bytes, status.pinned_bytes, status.bytes_sent,
      status.evictions, builder.CreateVector(followers), builder.CreateString(status.fault)));
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

ServerStatus read_status(const Message& message) {
  const auto* stored = verified<schema::StatusRecord>(message);
  if (stored == nullptr) fail(ErrorCode::mismatch, "the server's status is damaged");
  using flatbuffers::GetString;
  ServerStatus status{GetString(stored->store()),
                      GetString(stored->address()),
                      stored->version(),
                      stored->arrays(),
                      stored->bytes(),
                      stored->pinned_bytes(),
                      stored->bytes_sent(),
                      stored->evictions()};
  status.fault = GetString(stored->fault());
  if (stored->followers() == nullptr) return status;
  for (const schema::FollowerRecord* each : *stored->followers()) {
    status.followers.push_back(
        {each->id(),
         std::string(flatbuffers::GetStringView(each->name()).substr(0, longest_follower_name)),
         each->version(), status.version - std::min(status.version, each->fetched_version()),
         each->fetched_version(), each->pins(), each->bytes_from_server(), each->bytes_received(),
         each->bytes_relayed(), each->seconds_silent()});
  }
  return status;
}

}  // namespace repliq::detail
