#include "lazy/fixture.hpp"
#include "training/fixture.hpp"

namespace repliq::test {
namespace {

constexpr PullOptions changes_only{.everything = false};

class WorkingCopies : public TrainingTest, public ::testing::WithParamInterface<Sync> {
 protected:
  WorkingCopies() : TrainingTest({.deltas = Deltas::off, .bucket_bytes = 2 * mebibyte}) {}

  bool is_writer() const { return context.rank() == store.writer(); }
  void publish(const std::vector<std::pair<std::string, Floats>>& arrays) {
    std::vector<NamedArray> named;
    named.reserve(arrays.size());
    for (const auto& [name, values] : arrays) named.push_back({name, Array::borrow(values)});
    store.broadcast(named, 0);
  }
  WorkingCopy tied_pair(std::int64_t size) {
    const Array one = zeros(DType::f32, {size}, last_device());
    return {context, {{"embedding", one}, {"head", one}}};
  }

  Store store{context, "test", {.mode = GetParam()}};
};

INSTANTIATE_TEST_SUITE_P(Modes, WorkingCopies, ::testing::Values(Sync::immediate, Sync::lazy));

TEST_P(WorkingCopies, KeepTheirAddressesThroughAHundredUpdates) {
  publish({{"w", Floats(1000, 0)}, {"empty", {}}});
  WorkingCopy params = store.checkout(last_device());
  const Array kept = Array::borrow(params["w"].mutable_data(), DType::f32, {1000}, last_device());
  for (int step = 1; step <= 100; ++step) {
    publish({{"w", Floats(1000, static_cast<float>(step))}});
    EXPECT_EQ(params.pull(store), step + 1);
    ASSERT_THAT(read(kept), Each(step));
  }
  EXPECT_EQ(params["w"].data(), kept.data());
}

TEST_P(WorkingCopies, AreWrittenWholeUnlessAskedForChangesOnly) {
  publish({{"a", {1}}, {"b", {1}}});
  WorkingCopy params = store.checkout(last_device());
  fill(params["a"], 7);
  fill(params["b"], 7);
  publish({{"b", {2}}, {"unrelated", {3}}});
  params.pull(store, {}, changes_only);
  EXPECT_EQ(std::pair(read(params["a"])[0], read(params["b"])[0]), std::pair(7.0, 2.0));
  params.pull(store);
  EXPECT_THAT(read(params["a"]), ElementsAre(1));
  StagedPull staged = params.stage(store.snapshot());
  fill(params["b"], 7);
  staged.apply();
  EXPECT_THAT(read(params["b"]), ElementsAre(2));
}

TEST_P(WorkingCopies, NoteACommitOnlyOnceItHasHappened) {
  publish({{"a", {1}}});
  WorkingCopy params = store.checkout(last_device());
  if (!is_writer()) return;
  fill(params["a"], 5);
  StagedPull staged = params.stage(store.snapshot(), changes_only);
  {
    Transaction refused = store.begin();
    refused.set(params);
    refused.erase("absent");
    EXPECT_THROW(refused.commit(), Error);
  }
  staged.apply();
  EXPECT_THAT(read(params["a"]), ElementsAre(5));

  Transaction late = store.begin();
  late.set(params);
  params.pull(store);
  late.commit();
  params.pull(store, {}, changes_only);
  EXPECT_THAT(read(params["a"]), ElementsAre(5));

  params.commit(store);
  fill(params["a"], 6);
  params.pull(store, {}, changes_only);
  EXPECT_THAT(read(params["a"]), ElementsAre(6));
}

TEST_P(WorkingCopies, TakeViewsThatOverlapUnlessTheVersionContradictsItself) {
  const Array memory = zeros(DType::f32, {4}, last_device());
  const NamedArray left{"left", memory.slice(0, 0, 3)};
  const NamedArray right{"right", memory.slice(0, 2, 4)};
  const NamedArray column{"column", memory.reshape({2, 2}).select(1, 0)};
  for (const auto& lent : std::vector<std::vector<NamedArray>>{
           {left, right}, {right, {"all", memory}}, {column, right}}) {
    WorkingCopy views(context, lent);
    views.zero();
    publish({{"all", {1, 0, 3, 4}}, {"left", {1, 0, 3}}, {"right", {3, 4}}, {"column", {1, 3}}});
    views.pull(store);
    EXPECT_THAT(read(memory), ElementsAre(1, 0, 3, 4));
    publish({{"right", {9, 9}}});
    for (const PullOptions& options : {PullOptions{}, changes_only, {.stage_on_host = true}}) {
      EXPECT_THAT(message_of([&] { views.pull(store, {}, options); }),
                  HasSubstr("and \"right\": they overlap in the working copy, and differ there"));
    }
    EXPECT_THAT(read(memory), ElementsAre(1, 0, 3, 4));
  }
}

TEST_P(WorkingCopies, CarryUnsavedArraysThatNoCheckpointHas) {
  const std::string cache = std::string(unsaved_prefix) + "cache";
  WorkingCopy params(context, last_device(), {{"w", DType::f32, {1}}, {cache, DType::f32, {1}}});
  publish({{"w", {1}}, {cache, {2}}});
  params.pull(store);
  EXPECT_THAT(read(params[cache]), ElementsAre(2));
  EXPECT_EQ(store.snapshot().size(), 1);
  EXPECT_EQ(store.snapshot().list_unsaved().at(0).name, cache);

  const SharedFolder folder;
  save_all(store, folder / "");
  EXPECT_EQ(inspect(folder / "").arrays.size(), 1);
  load(store, folder / "", {.replace = true});
  EXPECT_EQ(store.snapshot().size(), 1);
  fill(params[cache], 3);
  params.pull(store);
  EXPECT_THAT(read(params[cache]), ElementsAre(3));
}

TEST_P(WorkingCopies, CarryTheLogicalValuesOfLentViews) {
  const Array matrix = zeros(DType::f32, {2, 3}, last_device());
  const Array wide = zeros(DType::f32, {2, 4}, last_device());
  WorkingCopy lent(
      context,
      {{"t", matrix.transpose()}, {"left", wide.slice(1, 0, 1)}, {"right", wide.slice(1, 2, 4)}});
  if (is_writer()) {
    write(matrix, {1, 2, 3, 4, 5, 6});
    write(wide, {1, 0, 3, 4, 5, 0, 7, 8});
    EXPECT_EQ(lent.commit(store), 1);
    lent.zero();
  }
  store.sync();
  EXPECT_THAT(read(store.get("t")), ElementsAre(1, 4, 2, 5, 3, 6));
  lent.pull(store);
  EXPECT_THAT(read(matrix), ElementsAre(1, 2, 3, 4, 5, 6));
  EXPECT_THAT(read(wide), ElementsAre(1, 0, 3, 4, 5, 0, 7, 8));
}

TEST_P(WorkingCopies, SendTiedNamesOnceAndSaveThemInFull) {
  WorkingCopy tied = tied_pair(mebibyte / 4);
  const std::uint64_t before = payload(context);
  if (is_writer()) {
    fill(tied["head"], 5);
    tied.commit(store);
  }
  store.sync({"embedding", "head"});
  EXPECT_EQ(store.get("embedding").data(), store.get("head").data());
  if (!is_writer()) EXPECT_LT(payload(context) - before, 1.1 * mebibyte);

  const SharedFolder folder;
  save_all(store, folder / "tied.safetensors");
  EXPECT_GT(std::filesystem::file_size(folder / "tied.safetensors"), 2 * mebibyte);
  load(store, folder / "tied.safetensors");
  tied.zero();
  tied.pull(store);
  EXPECT_TRUE(read(tied["embedding"]) == Doubles(mebibyte / 4, 5));
  const WorkingCopy gradients = tied.zeros_like();
  EXPECT_EQ(gradients["embedding"].data(), gradients["head"].data());
}

TEST_P(WorkingCopies, FillTiedNamesFromOneAndRefuseTwoThatDiffer) {
  WorkingCopy tied = tied_pair(2);
  publish({{"head", {1, 2}}});
  tied.pull(store);
  EXPECT_THAT(read(tied["embedding"]), ElementsAre(1, 2));
  publish({{"embedding", {1, 3}}});
  for (const bool on_host : {true, false}) {
    EXPECT_THAT(
        message_of([&] { tied.pull(store, {}, {.stage_on_host = on_host}); }),
        HasSubstr("\"embedding\" and \"head\": they are tied in the working copy, and differ"));
  }
  EXPECT_THAT(read(tied["head"]), ElementsAre(1, 2));
}

TEST_P(WorkingCopies, StayAsTheyWereWhenAVersionDoesNotFit) {
  publish({{"a", {1}}, {"b", {1, 2}}});
  const Array a = zeros(DType::f32, {1}, last_device());
  const auto refusal = [&](const std::string& name, DType dtype, const Shape& shape) {
    WorkingCopy lent(context, {{"a", a}, {name, zeros(dtype, shape, last_device())}});
    return message_of([&] { lent.pull(store); });
  };
  EXPECT_EQ(refusal("b", DType::f32, {2, 1}),
            "cannot pull array \"b\": it is F32[2] in version 1 of store \"test\", and F32[2, 1] "
            "in the working copy");
  EXPECT_THAT(refusal("b", DType::i32, {2}), HasSubstr("and I32[2] in the working copy"));
  EXPECT_THAT(refusal("c", DType::f32, {2}), HasSubstr("there is no array \"c\" in version 1"));
  EXPECT_THAT(read(a), ElementsAre(0));
}

TEST_P(WorkingCopies, AreLeftAloneUntilAStagedPullIsApplied) {
  const Floats values(mebibyte / 4, 2);
  WorkingCopy params(context, last_device(),
                     {{"a", DType::f32, {mebibyte / 4}},
                      {"b", DType::f32, {mebibyte / 4}},
                      {"c", DType::f32, {mebibyte / 4}}});
  for (const bool on_host : {false, true}) {
    params.zero();
    publish({{"a", values}, {"b", values}, {"c", values}});
    const Snapshot pinned = store.snapshot();
    const bool was_resident = pinned.is_resident("c", last_device());
    StagedPull pull = params.stage(pinned, {.stage_on_host = on_host});
    pinned.get("a");  // It may meet its own stand-in on the way.
    EXPECT_TRUE(eventually([&] { return pull.done(); }));
    EXPECT_TRUE(read(params["c"]) == Doubles(values.size(), 0));
    const bool passes_through = on_host && !was_resident && !last_device().is_host();
    EXPECT_EQ(pinned.is_resident("c", last_device()), !passes_through);

    publish({{"c", Floats(values.size(), 3)}});
    const std::uint64_t fetched = context.counters().shared_memory.bytes_received +
                                  context.counters().exported_memory.bytes_received;
    EXPECT_EQ(pull.apply(), pinned.version());
    EXPECT_EQ(context.counters().shared_memory.bytes_received +
                  context.counters().exported_memory.bytes_received,
              fetched);
    for (const auto& [name, array] : params.arrays())
      EXPECT_TRUE(read(array) == Doubles(values.size(), 2)) << name;
    EXPECT_THROW(pull.apply(), Error);
  }
}

TEST_P(WorkingCopies, RefuseAStagedPullThatAnotherHasOvertaken) {
  publish({{"a", {1}}});
  WorkingCopy params = store.checkout(last_device());
  StagedPull old = params.stage(store.snapshot());
  publish({{"a", {2}}});
  params.pull(store);
  EXPECT_THAT(message_of([&] { old.apply(); }), HasSubstr("stage a new one"));
  EXPECT_THAT(read(params["a"]), ElementsAre(2));
}

TEST_P(WorkingCopies, AreClosedToOtherCallsDuringAReduction) {
  publish({{"a", {1}}});
  std::vector<Contribution> parts;
  for (const Device device : context.devices()) parts.push_back({store.checkout(device)});
  WorkingCopy& params = parts[0].copy;
  Reduction pending = start_sum(parts);
  EXPECT_THAT(message_of([&] { params.pull(store); }), HasSubstr("before the wait"));
  EXPECT_THAT(message_of([&] { params.zero(); }), HasSubstr("before the wait"));
  if (is_writer())
    EXPECT_THAT(message_of([&] { params.commit(store); }), HasSubstr("before the wait"));
  EXPECT_TRUE(params.valid());
  pending.wait();
  params.pull(store, {}, changes_only);
  EXPECT_THAT(read(params["a"]), ElementsAre(replicas));
}

using Lending = TrainingTest;

TEST_F(Lending, RefusesWhatCannotBeWrittenSafely) {
  const Device device = last_device();
  const Array square = zeros(DType::f32, {4, 4}, device);
  const auto refusal = [&](const std::vector<NamedArray>& lent) {
    return message_of([&] { WorkingCopy(context, lent); });
  };
  EXPECT_THAT(refusal({{"a", square}, {"a", square}}), HasSubstr("two arrays named \"a\""));
  EXPECT_THAT(refusal({{"a", {}}}), HasSubstr("no value was given for array \"a\""));
  EXPECT_THAT(refusal({{"a", Array::borrow(square.data(), DType::f32, {4}, device)}}),
              HasSubstr("read-only"));
  EXPECT_THAT(refusal({{"a", Array::borrow(square.mutable_data(), DType::f32, {4}, device, {0})}}),
              HasSubstr("its strides repeat"));
  EXPECT_THAT(
      refusal({{"a", Array::borrow(square.mutable_data(), DType::f32, {4, 4}, device, {1, 1})}}),
      HasSubstr("its strides repeat"));
  if (device != Device{})
    EXPECT_THAT(refusal({{"a", square}, {"b", zeros(DType::f32, {1}, {})}}),
                HasSubstr("it is on device 0 (host)"));
  EXPECT_EQ(thrown_by([&] {
              WorkingCopy(context, {{"a", square}})["b"];
            }).code(),
            ErrorCode::not_found);
}

}  // namespace
}  // namespace repliq::test
