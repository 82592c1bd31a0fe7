#include "store/working/exchange.hpp"

#include <algorithm>

#include "device/host/kernels.hpp"

namespace repliq::detail {
namespace {

constexpr std::size_t shard_granule = 64;

/// The most bytes that a bucket's sum takes: twice a bucket of halves.
std::size_t room_for_sum(const Buckets& buckets) { return 2 * buckets.room(); }

bool all_over(std::vector<Request>& requests) {
  while (!requests.empty() && requests.back().test()) requests.pop_back();
  return requests.empty();
}

}  // namespace

Shard::Shard(const Bucket& bucket, std::size_t part, std::size_t parts) {
  const std::size_t elements = bucket.bytes / element_bytes(bucket.dtype);
  const std::size_t each = round_up(ceil_div(elements, parts), shard_granule);
  first = std::min(elements, part * each);
  count = std::min(each, elements - first);
}

std::size_t ExchangeSlot::bytes(const Buckets& buckets, std::size_t groups) {
  return 2 * room_for_sum(buckets) + buckets.room() + groups * shard_granule * sizeof(double);
}

ExchangeSlot ExchangeSlot::at(std::byte* start, const Buckets& buckets) {
  std::byte* result = start + room_for_sum(buckets);
  return {start, result + buckets.room(), result};
}

Exchange::Exchange(Runtime& runtime, const std::vector<int>& leaders)
    : runtime_(runtime),
      leaders_(leaders),
      own_(std::ranges::find(leaders, runtime.rank()) - leaders.begin()) {}

void Exchange::send_partial(const Bucket& bucket, const ExchangeSlot& slot) {
  const std::size_t groups = leaders_.size();
  const std::size_t width = element_bytes(bucket.dtype);
  const std::size_t sum_width = element_bytes(sum_dtype(bucket.dtype));
  const Shard own(bucket, own_, groups);
  const auto term_of = [&](std::size_t group) {
    return group == own_ ? slot.partial + own.first * sum_width
                         : slot.incoming + group * own.count * sum_width;
  };
  bucket_ = &bucket;
  sum_.clear();
  sum_.add_target(result_ = slot.result + own.first * width);
  for (std::size_t group = 0; group < groups; ++group) sum_.add_source(term_of(group), 1);

  // Each starts with its neighbour, so that not all send to one at once.
  for (std::size_t step = 1; step < groups; ++step) {
    const std::size_t group = (own_ + step) % groups;
    const Shard theirs(bucket, group, groups);
    const int leader = leaders_[group];
    partials_.push_back(receive({term_of(group), own.count * sum_width}, leader, Tag::payload));
    others_.push_back(
        receive({slot.result + theirs.first * width, theirs.count * width}, leader, Tag::result));
    send({slot.partial + theirs.first * sum_width, theirs.count * sum_width}, leader, Tag::payload);
  }
}

bool Exchange::try_to_send_result() {
  if (!all_over(partials_)) return false;
  const std::size_t count = Shard(*bucket_, own_, leaders_.size()).count;
  combine_on_host(sum_.job(sum_dtype(bucket_->dtype), bucket_->dtype, count));
  for (std::size_t step = 1; step < leaders_.size(); ++step) {
    send({result_, count * element_bytes(bucket_->dtype)},
         leaders_[(own_ + step) % leaders_.size()], Tag::result);
  }
  return true;
}

bool Exchange::finished() { return all_over(others_); }

void Exchange::send(ConstBytes bytes, int to, Tag tag) {
  if (bytes.empty()) return;
  others_.push_back(runtime_.job.channel().send(bytes, to, tag));
  runtime_.traffic.mpi.count({.transfers = 1, .bytes_sent = bytes.size()});
}

Request Exchange::receive(Bytes bytes, int from, Tag tag) {
  runtime_.traffic.mpi.count({.bytes_received = bytes.size()});
  return bytes.empty() ? Request{} : runtime_.job.channel().receive(bytes, from, tag);
}

}  // namespace repliq::detail
