#include "model/shard_plan.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/array_access.hpp"
#include "core/boxes.hpp"

namespace repliq::detail {
namespace {

/// The shards that have exactly one box.
struct Replicas {
  Box box;
  /// That of the first.
  std::size_t source;
  std::vector<ShardPlan::Holder> holders{};
};

/// All shards of one name.
struct Gathered {
  ShardInfo first;
  int first_rank;
  std::vector<Replicas> boxes{};
};

std::string describe_array(const ShardInfo& shard) {
  return describe(shard.given_dtype, shard.whole) +
         (shard.stored_dtype != shard.given_dtype
              ? fmt::format(", cast to {},", to_string(shard.stored_dtype))
              : "");
}

ShardInfo read_shard(MessageReader& reader) {
  const auto dims = [&] { return Dims(reader.get_list<std::int64_t>()); };
  return {std::string(reader.get_text()),
          reader.get<DType>(),
          reader.get<DType>(),
          dims(),
          {dims(), dims()},
          reader.get<std::size_t>()};
}

std::vector<Gathered> gather_by_name(std::span<const Message> descriptions) {
  std::vector<Gathered> arrays;
  std::unordered_map<std::string, std::size_t> positions;
  for (int rank = 0; rank < std::ssize(descriptions); ++rank) {
    MessageReader reader(descriptions[rank]);
    for (std::size_t index = 0; !reader.done(); ++index) {
      const ShardInfo shard = read_shard(reader);
      const auto [position, is_new] = positions.try_emplace(shard.name, arrays.size());
      auto& [first, first_rank, boxes] =
          is_new ? arrays.emplace_back(Gathered{shard, rank}) : arrays[position->second];
      // An empty shard cannot show that it is tied to an array that keeps its dtype.
      if (boxes.empty()) first.stored_dtype = shard.stored_dtype;
      if (shard.given_dtype != first.given_dtype || shard.whole != first.whole ||
          (shard.stored_dtype != first.stored_dtype && !is_empty(shard.box))) {
        fail(ErrorCode::mismatch, "array {} is {} on rank {}, but {} on rank {}", quote(shard.name),
             describe_array(first), first_rank, describe_array(shard), rank);
      }
      if (is_empty(shard.box)) continue;
      if (boxes.empty()) first_rank = rank;
      auto same = std::ranges::find(boxes, shard.box, &Replicas::box);
      if (same == boxes.end()) same = boxes.insert(same, {shard.box, shard.source});
      same->holders.push_back({rank, index});
    }
  }
  return arrays;
}

void require_covered(const ShardPlan::Entry& array) {
  std::int64_t missing = element_count(array.shape);
  for (const ShardPlan::Piece& piece : array.pieces) missing -= element_count(piece.box.shape);
  if (missing == 0) return;
  std::vector<Box> gaps{whole_box(array.shape)};
  for (const ShardPlan::Piece& piece : array.pieces) gaps = subtract(gaps, piece.box);
  fail(ErrorCode::mismatch, "no rank has box {} of array {}, whose shape is {}",
       to_string(gaps.at(0)), quote(array.name), to_string(array.shape));
}

}  // namespace

Message describe_shards(std::span<const ShardInfo> shards) {
  MessageWriter writer;
  for (const ShardInfo& shard : shards) {
    writer.put_text(shard.name).put(shard.given_dtype).put(shard.stored_dtype);
    for (const Dims* dims : {&shard.whole, &shard.box.start, &shard.box.shape})
      writer.put_list(std::vector(dims->begin(), dims->end()));
    writer.put(shard.source);
  }
  return writer.take();
}

ShardPlan::ShardPlan(std::span<const Message> descriptions) {
  for (const auto& [first, first_rank, boxes] : gather_by_name(descriptions)) {
    const std::size_t position = arrays.size();
    Entry& array = arrays.emplace_back(Entry{first.name, first.stored_dtype, first.whole});
    for (const auto& [box, source, holders] : boxes) {
      // Replicas take turns, and tied names go to the same one.
      const Holder keeper = holders[source % holders.size()];
      if (holders.size() > 1) overlaps.push_back({position, box, holders});
      std::vector<Box> rest{box};
      for (const Piece& earlier : array.pieces) {
        if (!intersect(earlier.box, box)) continue;
        overlaps.push_back({position, intersection(earlier.box, box), {earlier.holder, keeper}});
        rest = subtract(rest, earlier.box);
      }
      for (Box& each : rest) array.pieces.push_back({std::move(each), keeper});
    }
    require_covered(array);
  }
}

}  // namespace repliq::detail
