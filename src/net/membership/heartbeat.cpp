#include "net/membership/heartbeat.hpp"

#include <set>

#include <membership_generated.h>

#include "core/schema.hpp"

namespace repliq::detail {
namespace {

void require_heartbeat(bool is_sound) {
  if (!is_sound) fail(ErrorCode::transport, "it sent a damaged heartbeat");
}

auto write_view(flatbuffers::FlatBufferBuilder& builder, const View& view) {
  std::vector<flatbuffers::Offset<schema::MemberRecord>> members;
  for (const auto& [id, card] : view.members)
    members.push_back(schema::CreateMemberRecord(builder, id, builder.CreateString(card)));
  const auto list = builder.CreateVector(members);
  return schema::CreateViewRecord(builder, view.epoch, list, view.steps,
                                  static_cast<std::uint8_t>(view.fault.code),
                                  builder.CreateString(view.fault.text));
}

Fault read_fault(std::uint8_t code, const flatbuffers::String& text) {
  require_heartbeat(code <= static_cast<std::uint8_t>(ErrorCode::rank_lost));
  return {static_cast<ErrorCode>(code), text.str()};
}

/// `room` bounds what it unpacks, since many entries may point at one card.
View read_view(const schema::ViewRecord& record, std::size_t room) {
  View view{record.epoch(), {}, record.steps(), read_fault(record.fault_code(), *record.fault())};
  std::set<ProcessId> ids;
  for (const schema::MemberRecord* member : *record.members()) {
    require_heartbeat(member->card()->size() <= room && ids.insert(member->id()).second);
    room -= member->card()->size();
    view.members.push_back({member->id(), member->card()->str()});
  }
  require_heartbeat(view.members.empty() == (view.epoch == 0));
  return view;
}

}  // namespace

Message write_heartbeat(const Heartbeat& heartbeat) {
  flatbuffers::FlatBufferBuilder builder;
  flatbuffers::Offset<schema::StandpointRecord> record;
  if (const std::optional<Standpoint>& own = heartbeat.standpoint) {
    const schema::BallotRecord promised(own->promised.round, own->promised.leader);
    const schema::BallotRecord accepted(own->accepted.round, own->accepted.leader);
    record = schema::CreateStandpointRecord(
        builder, write_view(builder, own->view), builder.CreateVector(own->suspects),
        builder.CreateString(own->endpoint), own->has_stopped, own->steps,
        static_cast<std::uint8_t>(own->fault.code), builder.CreateString(own->fault.text),
        &promised, &accepted, write_view(builder, own->proposal), own->is_preparing);
  }
  const auto note = heartbeat.note ? builder.CreateString(*heartbeat.note) : 0;
  builder.Finish(schema::CreateHeartbeatRecord(builder, heartbeat.stamp, heartbeat.echo,
                                               heartbeat.is_urgent, record, note));
  return {reinterpret_cast<const char*>(builder.GetBufferPointer()), builder.GetSize()};
}

Heartbeat read_heartbeat(const Message& message, const Member& sender) {
  const auto* record = verified<schema::HeartbeatRecord>(message);
  require_heartbeat(record != nullptr);
  Heartbeat heartbeat{record->stamp(), record->echo(), record->is_urgent()};
  if (record->note() != nullptr) heartbeat.note = record->note()->str();
  const schema::StandpointRecord* said = record->standpoint();
  if (said == nullptr) return heartbeat;
  require_heartbeat(is_aligned(said->suspects()));
  const Standpoint& read = heartbeat.standpoint.emplace(
      Standpoint{.self = sender,
                 .view = read_view(*said->view(), message.size()),
                 .is_preparing = said->is_preparing(),
                 .suspects = {said->suspects()->begin(), said->suspects()->end()},
                 .endpoint = said->endpoint()->str(),
                 .has_stopped = said->has_stopped(),
                 .steps = said->steps(),
                 .fault = read_fault(said->fault_code(), *said->fault()),
                 .promised = {said->promised()->round(), said->promised()->leader()},
                 .accepted = {said->accepted()->round(), said->accepted()->leader()},
                 .proposal = read_view(*said->proposal(), message.size())});
  require_heartbeat(read.accepted <= read.promised &&
                    (read.accepted.round == 0 || read.proposal.epoch == read.view.epoch + 1));
  return heartbeat;
}

}  // namespace repliq::detail
