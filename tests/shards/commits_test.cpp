#include "shards/fixture.hpp"

namespace repliq::test {
namespace {

class ShardCommits : public ShardTest {
 protected:
  /// Every rank gets the same error, and keeps the version that it had.
  std::string refusal_of(const std::vector<Shard>& shards, const CommitOptions& options = {}) {
    const std::uint64_t version = store.commit_shards({own_rows(weights)});
    std::string message =
        message_of<AgreedError>([&] { store.commit_shards(shards, {}, options); });
    EXPECT_EQ(store.sync().version, version);
    EXPECT_TRUE(can_read(store.snapshot(), weights, weights.all()));
    return message;
  }
  std::size_t host_bytes() { return context.memory().host_replica_stats().live_bytes; }

  Whole weights{"w", DType::f32, {600, 512}, 1};
  Whole other{"w", DType::f32, {600, 512}, 2};
};

TEST_F(ShardCommits, MoveNoPayloadAndLeaveEachRankItsOwnPart) {
  EXPECT_EQ(store.commit_shards({own_rows(weights)}, {}, {.metadata = {{"step", "7"}}}), 1);
  EXPECT_EQ(payload(context), 0);
  EXPECT_EQ(host_bytes(), weights.bytes.size() / context.ranks());
  EXPECT_THAT(store.list(),
              ElementsAre(ArrayInfo{"w", DType::f32, weights.shape, weights.bytes.size()}));
  EXPECT_EQ(store.snapshot().metadata().at("step"), "7");
  EXPECT_THAT(context.all_gather(std::to_string(store.snapshot().id())),
              Each(std::to_string(store.snapshot().id())));
}

TEST_F(ShardCommits, KeepOnceWhatSeveralRanksOrNamesHave) {
  const Shard replica = shard(weights, weights.all());
  store.commit_shards({replica, {"tied", replica.value, replica.whole, replica.start}});
  EXPECT_EQ(sum_over_ranks(host_bytes()), weights.bytes.size());
  EXPECT_TRUE(has(context, store.get("tied"), weights, weights.all()));
}

TEST_F(ShardCommits, ThatDoNotFitTogetherAreRefusedByName) {
  NEEDS_RANKS(2);
  EXPECT_THAT(refusal_of(is_last() ? std::vector<Shard>() : std::vector{own_rows(other)}),
              AllOf(HasSubstr("no rank has box ["), HasSubstr(R"(600, 0:512] of array "w")")));
  EXPECT_THAT(refusal_of({shard(is_last() ? other : weights, weights.all())}),
              AllOf(HasSubstr(R"(array "w" on rank 0 and on rank)"), HasSubstr("differ there")));
  EXPECT_THAT(
      refusal_of({is_last() ? shard(other, {{5, 7}, {1, 1}}) : shard(weights, weights.all())}),
      HasSubstr("both have box [5:6, 7:8]"));
  EXPECT_THAT(refusal_of({own_rows(is_last() ? Whole("w", DType::i32, {600, 512}, 1) : other)}),
              HasSubstr(R"(array "w" is F32[600, 512] on rank 0, but I32[600, 512] on rank)"));
  EXPECT_THAT(refusal_of({own_rows(is_last() ? Whole("w", DType::f32, {600, 511}, 1) : other)}),
              HasSubstr("but F32[600, 511]"));
  EXPECT_THAT(refusal_of({own_rows(other)}, {.dtype = is_last() ? DType::f16 : DType::f32}),
              HasSubstr("cast to F16"));
}

TEST_F(ShardCommits, WithBadInputOnOneRankAreRefusedOnAll) {
  Shard outside = own_rows(other);
  if (is_last()) outside.start = {599, 1};
  EXPECT_THAT(refusal_of({outside}), HasSubstr(R"(does not fit in array "w")"));
  EXPECT_THAT(refusal_of({is_last() ? Shard{"w", {}, {}, {}} : own_rows(other)}),
              HasSubstr("no value"));
  EXPECT_THAT(refusal_of({own_rows(other)}, {.dtype = DType::i8}),
              HasSubstr("cannot commit as I8"));
  EXPECT_THAT(refusal_of({own_rows(other)}, {.dtype = DType::f16, .keep_dtype = {"v"}}),
              HasSubstr(R"(keep_dtype names array "v")"));
  Store immediate(context, "immediate");
  EXPECT_THAT(message_of<AgreedError>([&] { immediate.commit_shards({}); }),
              HasSubstr("make it lazy"));
  WorkingCopy copy = WorkingCopy::of_shards(context, {own_rows(other)});
  EXPECT_THAT(message_of<AgreedError>([&] { copy.broadcast(store); }), HasSubstr("sharded"));
  if (is_writer()) EXPECT_THAT(message_of([&] { store.begin().set(copy); }), HasSubstr("sharded"));
}

TEST_F(ShardCommits, ThatAnOwnerHasNoMemoryForLeaveTheOldVersion) {
  Context tight({.memory_limit = is_last() ? 8 * mebibyte : unlimited});
  Store small(tight, "test", {.mode = Sync::lazy});
  const auto commit_rows = [&](const Whole& whole) {
    const Box box = whole.chunk(0, tight.rank(), tight.ranks());
    small.commit_shards({{"w", whole.view(box), whole.shape, box.start}});
  };
  commit_rows(weights);
  const AgreedError error = thrown_by<AgreedError>([&] {
    commit_rows({"w", DType::u8, {tight.ranks(), 9 * mebibyte}, 3});
  });
  EXPECT_EQ(std::pair(error.code(), small.sync().version),
            std::pair(ErrorCode::out_of_memory, 1UL));
  EXPECT_TRUE(has(tight, small.get("w"), weights, weights.all()));
}

TEST_F(ShardCommits, AreKeptByTheirOwnersForAsLongAsASnapshotNeedsThem) {
  store.commit_shards({own_rows(weights)});
  std::optional<Snapshot> first = is_last() ? std::optional(store.snapshot()) : std::nullopt;
  for (int version = 0; version < 8; ++version) store.commit_shards({own_rows(other)});
  store.hand_over(last_rank());
  if (is_writer()) store.rename("w", "v");
  store.sync();
  EXPECT_TRUE(has(context, store.get("v"), other, other.all()));
  if (first) EXPECT_TRUE(can_read(*first, weights, weights.all()));
  barrier();
  first.reset();
  if (is_writer()) store.erase("v");
  EXPECT_TRUE(eventually([&] { return host_bytes() == 0; })) << host_bytes();
  barrier();
}

TEST_F(ShardCommits, AreSavedWholeAndPulledBackInAnotherLayout) {
  const SharedFolder folder;
  WorkingCopy::of_shards(context, {own_rows(weights)}).commit(store);
  save_all(store, folder / "");
  for (const Sync mode : {Sync::immediate, Sync::lazy}) {
    Store loaded(context, "loaded", {.mode = mode});
    load(loaded, folder / "", {.on_devices = true});
    const Box columns = weights.chunk(1, context.rank(), context.ranks());
    WorkingCopy copy = WorkingCopy::of_shards(context, {shard(other, columns)}).zeros_like();
    copy.pull(loaded);
    EXPECT_TRUE(has(context, copy["w"], weights, columns));
    barrier();
  }
}

using Casts = ShardTest;

TEST_F(Casts, RoundAsPyTorchDoesAndSpareOtherArrays) {
  // The first double is just above a tie in BF16, and would be that tie as a float.
  const std::vector<double> doubles{1 + 0x1p-8 + 0x1p-40, -2.5};
  const Floats floats{1 + 0x1p-8F, 1 + 0x3p-8F, 3.4e38F, -0.F};
  const std::vector<std::int32_t> counts{1, 2};
  const auto here = [&](const auto& values) {
    return context.memory().clone(Array::borrow(values), context.device(0));
  };
  const Array kept = here(floats);
  const WorkingCopy copy(context, {{"d", here(doubles)},
                                   {"f", here(floats)},
                                   {"i", here(counts)},
                                   {"kept", kept},
                                   {"tied", kept}});
  if (is_writer()) copy.commit(store, {}, {.dtype = DType::bf16, .keep_dtype = {"tied"}});
  store.sync();
  EXPECT_THAT(read_back<std::uint16_t>(context, store.get("d")), ElementsAre(0x3f81, 0xc020));
  EXPECT_THAT(read_back<std::uint16_t>(context, store.get("f")),
              ElementsAre(0x3f80, 0x3f82, 0x7f80, 0x8000));
  EXPECT_TRUE(holds(context, store, "i", counts));
  EXPECT_TRUE(holds(context, store, "kept", floats));
  EXPECT_THAT(store.verify().mismatches, IsEmpty());

  WorkingCopy back = copy;
  EXPECT_THAT(message_of([&] { back.pull(store); }), HasSubstr("it is BF16[2]"));
  back.pull(store, {}, {.everything = false, .cast = true});
  EXPECT_THAT(read_back<double>(context, back["d"]), ElementsAre(1 + 0x1p-7, -2.5));
  barrier();
}

TEST(LargeCasts, OfStridedShardsGoInStretches) {
  Context context({.bucket_bytes = 64 * kibibyte});
  Store store(context, "test", {.mode = Sync::lazy});
  constexpr std::int64_t rows = 3;
  constexpr std::int64_t columns = 200'001;
  Floats values(rows * columns);
  for (std::size_t at = 0; at < values.size(); ++at)
    values[at] = static_cast<float>(at % 2039) + static_cast<float>(context.rank());
  const Array given = context.memory()
                          .clone(Array::borrow(values), context.device(0))
                          .reshape({columns, rows})
                          .transpose();
  const Shard own{"w", given, {rows * context.ranks(), columns}, {rows * context.rank(), 0}};
  store.commit_shards({own}, {}, {.dtype = DType::f16});
  WorkingCopy copy = WorkingCopy::of_shards(context, {own}).zeros_like();
  copy.pull(store, {}, {.cast = true});
  EXPECT_TRUE(read_back(context, copy["w"]) == read_back(context, given));
  EXPECT_THAT(store.verify().mismatches, IsEmpty());
}

}  // namespace
}  // namespace repliq::test
