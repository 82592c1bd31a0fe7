// An input is a width and a length, and then bytes that serve as a delta and as new values.

#include <algorithm>
#include <vector>

#include "codec/chunk.hpp"
#include "core/wire.hpp"
#include "fuzz/fuzz.hpp"

namespace repliq::fuzz {

void run(std::string_view input) {
  using namespace detail;
  MessageReader reader(input);
  const std::size_t width = std::size_t{1} << reader.get<std::uint8_t>() % 4;
  const std::size_t bytes = (1 + reader.get<std::uint16_t>() % 2048) * width;
  const ConstBytes rest = std::as_bytes(std::span(input.substr(3)));
  const std::vector<std::byte> base(bytes);
  std::vector<std::byte> target(bytes);
  apply_delta(*pools(), {target, {}, base.data(), width}, rest, 0);

  std::vector<std::byte> now(bytes);
  std::ranges::copy(rest.first(std::min(bytes, rest.size())), now.begin());
  std::vector<std::byte> delta(room_for_delta(bytes));
  if (const auto info = encode_delta(*pools(), {now, {}, base.data(), width}, delta.data())) {
    const bool applied = apply_delta(*pools(), {target, {}, base.data(), width},
                                     {delta.data(), info->bytes}, info->digest);
    require(applied && target == now, "a delta rebuilds its array");
  }
}

}  // namespace repliq::fuzz
