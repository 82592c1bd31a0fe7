#include "replication/messages.hpp"

#include "support/values.hpp"

namespace repliq::test {
namespace {

using detail::Coding;
using detail::FetchReply;
using detail::FetchRequest;
namespace schema = detail::schema;

template <class Body>
detail::MessageBody pass(const Body& body) {
  return detail::read_message(detail::write_message(body),
                              {.ranks = 2, .devices = 1, .chunk_bytes = 1024});
}

FetchRequest request_for(std::uint64_t offset, std::uint64_t bytes, std::uint64_t base = 0) {
  return {{}, 1, schema::Path::network, false, 0, {{7, offset, bytes, base}}, "", base != 0};
}

TEST(ReplicationMessages, AreRefusedWithAFieldOutOfBounds) {
  EXPECT_EQ(pass(request_for(256, 1024)).AsFetchRequest()->parts.at(0).bytes(), 1024);
  const auto refusal = [](const auto& body) { return message_of([&] { pass(body); }); };
  EXPECT_THAT(refusal(request_for(0, 1025)), HasSubstr("wrong size"));
  EXPECT_THAT(refusal(request_for(~std::uint64_t{255}, 512)), HasSubstr("wrong offset"));
  EXPECT_THAT(refusal(FetchRequest{}), HasSubstr("wrong number of parts"));
  EXPECT_THAT(refusal(FetchRequest{{}, 1, schema::Path::loan, false, 1, {}, "", false}),
              HasSubstr("wrong device"));
  schema::SourcesT sources;
  sources.assignments = {{7, 2, false}};
  EXPECT_THAT(refusal(sources), HasSubstr("wrong source"));
  EXPECT_THAT(message_of([] { detail::read_message("nonsense", {}); }), HasSubstr("wrong layout"));
}

TEST(ReplicationMessages, AReplyMustFitItsRequest) {
  const auto reply = [](std::uint64_t offset, std::uint64_t bytes, Coding coding = Coding::raw) {
    return FetchReply{{}, 1, 0, "", {detail::served(offset, {bytes, 0, coding})}, {4096}, 0};
  };
  const auto refusal = [](const FetchReply& answer, const FetchRequest& request) {
    return message_of([&] { detail::check_reply(answer, request); });
  };
  EXPECT_NO_THROW(detail::check_reply(reply(0, 100, Coding::steps), request_for(0, 512, 6)));
  EXPECT_THAT(refusal(reply(0, 100, Coding::planes), request_for(0, 512)),
              HasSubstr("wrong coding"));
  EXPECT_THAT(refusal(reply(0, 100, Coding{3}), request_for(0, 512, 6)), HasSubstr("wrong coding"));
  EXPECT_THAT(refusal(reply(0, 100), request_for(0, 512)), HasSubstr("wrong size"));
  EXPECT_THAT(refusal(reply(0, 512, Coding::steps), request_for(0, 512, 6)),
              HasSubstr("wrong size"));
  EXPECT_THAT(refusal(reply(1, 512), request_for(0, 512)), HasSubstr("wrong offset"));
  FetchRequest exported = request_for(0, 512);
  exported.path = schema::Path::exported;
  EXPECT_NO_THROW(detail::check_reply(reply(3584, 512), exported));
  EXPECT_THAT(refusal(reply(3585, 512), exported), HasSubstr("wrong offset"));
  EXPECT_THAT(refusal({}, request_for(0, 512)), HasSubstr("wrong number of parts"));
}

}  // namespace
}  // namespace repliq::test
