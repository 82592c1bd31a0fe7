// Random shapes, and random layouts of writers and readers, against slices of a plain array.

#include <algorithm>

#include "shards/fixture.hpp"

namespace repliq::test {
namespace {

using Random = std::mt19937_64;

Whole random_array(std::string name, Random& random) {
  const std::array dtypes{DType::u8, DType::bf16, DType::f32, DType::i64};
  std::vector<std::int64_t> shape(random() % 5);
  // Half of the arrays are large enough to be sliced.
  std::int64_t room = random() % 2 == 0 ? 150'000 : 300;
  for (std::int64_t& extent : shape) {
    extent = &extent == &shape.back()
                 ? room
                 : 1 + static_cast<std::int64_t>(random() % std::min<std::int64_t>(room, 40));
    room = std::max<std::int64_t>(room / extent, 1);
  }
  std::ranges::shuffle(shape, random);
  if (!shape.empty() && random() % 20 == 0) shape[0] = 0;
  return {std::move(name), dtypes[random() % dtypes.size()], shape, random()};
}

Box random_box(const Shape& whole, Random& random) {
  std::vector<std::int64_t> start;
  std::vector<std::int64_t> shape;
  for (const std::int64_t extent : whole) {
    const bool is_cut = extent > 0 && random() % 3 != 0;
    start.push_back(is_cut ? static_cast<std::int64_t>(random() % extent) : 0);
    shape.push_back(is_cut ? 1 + static_cast<std::int64_t>(random() % (extent - start.back()))
                           : extent);
  }
  return {start, shape};
}

/// Boxes that cover the array, some of which are empty, repeated or overlapping.
std::vector<Box> random_cover(const Whole& whole, Random& random) {
  std::vector<Box> boxes{whole.all()};
  for (auto cuts = whole.shape.empty() ? 0 : random() % 5; cuts > 0; --cuts) {
    Box& box = boxes[random() % boxes.size()];
    const std::size_t dim = random() % whole.shape.size();
    std::vector start(box.start.begin(), box.start.end());
    std::vector first(box.shape.begin(), box.shape.end());
    std::vector second = first;
    first[dim] = static_cast<std::int64_t>(random() % (first[dim] + 1));
    second[dim] -= first[dim];
    start[dim] += first[dim];
    box.shape = first;
    boxes.push_back({start, second});
  }
  if (random() % 3 == 0) boxes.push_back(boxes[random() % boxes.size()]);
  if (random() % 3 == 0) boxes.push_back(random_box(whole.shape, random));
  std::ranges::shuffle(boxes, random);
  return boxes;
}

class Layouts : public ShardTest, public ::testing::WithParamInterface<Deltas> {
 protected:
  Layouts() : ShardTest({.deltas = GetParam(), .chunk_bytes = 64 * kibibyte}) {}

  /// A box alone, and others pulled into arrays of the reader's, the first of them strided.
  static void expect_boxes(Context& reader, const Snapshot& snapshot,
                           const std::vector<Whole>& arrays, Random random) {
    std::vector<Shard> shards;
    std::vector<std::pair<const Whole*, Box>> wanted;
    for (const Whole& whole : arrays) {
      const Box single = random_box(whole.shape, random);
      EXPECT_TRUE(has(reader, snapshot.get_box(whole.name, single), whole, single));
      for (int each = 0; each < 2; ++each) {
        const Box& box = wanted.emplace_back(&whole, random_box(whole.shape, random)).second;
        std::vector extents(box.shape.begin(), box.shape.end());
        const bool is_strided = each == 0 && extents.size() > 1;
        if (is_strided) std::swap(extents[0], extents[1]);
        const Array memory = reader.memory().allocate(whole.dtype, extents, reader.device(0));
        shards.push_back(
            {whole.name, is_strided ? memory.transpose(0, 1) : memory, whole.shape, box.start});
      }
    }
    WorkingCopy::of_shards(reader, shards).pull(snapshot, {}, {.stage_on_host = random() % 3 != 0});
    for (std::size_t index = 0; const auto& [whole, box] : wanted)
      EXPECT_TRUE(has(reader, shards[index++].value, *whole, box));
  }
};

INSTANTIATE_TEST_SUITE_P(Coding, Layouts, ::testing::Values(Deltas::off, Deltas::always));

TEST_P(Layouts, OfWritersAndReadersAreIndependent) {
  const char* asked = std::getenv("SCHEDULES");  // NOLINT(concurrency-mt-unsafe)
  const std::string address =
      context.all_gather(is_last() ? store.serve("127.0.0.1:0") : "").back();
  std::optional<Follower> follower;
  if (is_last()) follower = follow(address, with_token({.deltas = GetParam()}));
  for (std::uint64_t seed = 0; seed < (asked != nullptr ? std::stoul(asked) : 6); ++seed) {
    SCOPED_TRACE(seed);
    Random random(2 * seed + (GetParam() == Deltas::off ? 0 : 1));
    std::vector<Whole> arrays;
    for (const char* name : {"a", "b", "c"}) arrays.push_back(random_array(name, random));
    const Random layout(random());
    const Random boxes(random() + context.rank() % 2);
    // The second version has the same layouts, and so can travel as steps.
    for (int version = 0; version < 2; ++version) {
      std::vector<Shard> shards;
      for (Random same = layout; Whole & whole : arrays) {
        whole.step();
        for (const Box& box : random_cover(whole, same)) {
          if (std::cmp_equal(same() % context.ranks(), context.rank()))
            shards.push_back(shard(whole, box));
        }
      }
      store.commit_shards(shards);
      expect_boxes(context, store.snapshot(), arrays, boxes);
      if (follower && follower->sync().version > 0)
        expect_boxes(follower->context(), follower->snapshot(), arrays, boxes);
    }
    const VerifyReport report = store.verify();
    EXPECT_THAT(report.mismatches, IsEmpty());
    if (follower) EXPECT_EQ(follower->verify().digest, report.digest);
    for (const Whole& whole : arrays)
      EXPECT_TRUE(has(context, store.get(whole.name), whole, whole.all()));
    barrier();
  }
}

}  // namespace
}  // namespace repliq::test
