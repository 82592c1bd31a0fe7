#include "reduce/exchange.hpp"

#include <algorithm>

namespace repliq::detail {
namespace {

constexpr std::size_t shard_granule = 64;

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

std::size_t ExchangeSlot::bytes(const Buckets& buckets, std::size_t domains) {
  return 2 * buckets.room_for_sums() + buckets.room() +
         domains * shard_granule * sizeof(WideInteger);
}

ExchangeSlot ExchangeSlot::at(std::byte* start, const Buckets& buckets) {
  std::byte* result = start + buckets.room_for_sums();
  return {start, result + buckets.room(), result};
}

Exchange::Exchange(Group& group, const std::vector<int>& leaders)
    : group_(group),
      leaders_(leaders),
      own_(std::ranges::find(leaders, group.rank()) - leaders.begin()) {}

void Exchange::send_partial(const Bucket& bucket, const ExchangeSlot& slot,
                            std::span<const Factor> factors_of_domains) {
  const std::size_t domains = leaders_.size();
  const std::size_t width = element_bytes(bucket.dtype);
  const std::size_t sum_width = partial_sum_bytes(bucket.dtype);
  const Shard own(bucket, own_, domains);
  const auto term_of = [&](std::size_t domain) {
    return domain == own_ ? slot.partial + own.first * sum_width
                          : slot.incoming + domain * own.count * sum_width;
  };
  bucket_ = &bucket;
  sum_.clear();
  sum_.add_target(result_ = slot.result + own.first * width);
  for (std::size_t domain = 0; domain < domains; ++domain)
    sum_.add_source(term_of(domain), factors_of_domains[domain]);

  // Each starts with its neighbour, so that not all send to one at once.
  for (std::size_t step = 1; step < domains; ++step) {
    const std::size_t domain = (own_ + step) % domains;
    const Shard theirs(bucket, domain, domains);
    const int leader = leaders_[domain];
    if (factors_of_domains[domain].of_floats > 0)
      receive({term_of(domain), own.count * sum_width}, leader, Tag::payload);
    receive({slot.result + theirs.first * width, theirs.count * width}, leader, Tag::result);
    if (factors_of_domains[own_].of_floats > 0)
      send({slot.partial + theirs.first * sum_width, theirs.count * sum_width}, leader,
           Tag::payload);
  }
}

bool Exchange::try_to_send_result(const WeightedSum::Rounding& rounding,
                                  std::optional<Overflow>& overflow) {
  using Form = WeightedSum::Form;
  if (!all_over(partials_)) return false;
  const auto [first, count] = Shard(*bucket_, own_, leaders_.size());
  if (const auto element =
          sum_.add_on_host(bucket_->dtype, Form::partial, Form::plain, count, rounding))
    overflow = {bucket_, first + *element};
  for (std::size_t step = 1; step < leaders_.size(); ++step) {
    send({result_, count * element_bytes(bucket_->dtype)},
         leaders_[(own_ + step) % leaders_.size()], Tag::result);
  }
  return true;
}

bool Exchange::finished() { return all_over(others_); }

void Exchange::send(ConstBytes bytes, int to, Tag tag) {
  for (std::size_t size = 0; !bytes.empty(); bytes = bytes.subspan(size)) {
    size = std::min(bytes.size(), message_bytes_);
    others_.push_back(group_.endpoint().send(bytes.first(size), to, tag));
    group_.fabric().network.count({.transfers = 1, .bytes_sent = size});
  }
}

void Exchange::receive(Bytes bytes, int from, Tag tag) {
  group_.fabric().network.count({.bytes_received = bytes.size()});
  for (std::size_t size = 0; !bytes.empty(); bytes = bytes.subspan(size)) {
    size = std::min(bytes.size(), message_bytes_);
    (tag == Tag::payload ? partials_ : others_)
        .push_back(group_.endpoint().receive(bytes.first(size), from, tag));
  }
}

}  // namespace repliq::detail
