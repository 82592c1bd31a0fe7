// An input is a dtype, a length and a seed for the base. The rest serves as a code for each
// decoder, as changes to the base for each encoder, and as damage to what those write.

#include <algorithm>
#include <random>
#include <vector>

#include "codec/planes.hpp"
#include "core/wire.hpp"
#include "device/host/kernels.hpp"
#include "fuzz/fuzz.hpp"
#include "support/kernel_codec.hpp"

namespace repliq::fuzz {

void run(std::string_view input) {
  using namespace detail;
  MessageReader reader(input);
  const ElementType type =
      element_type(static_cast<DType>(reader.get<std::uint8_t>() % dtype_count));
  const std::size_t length = reader.get<std::uint16_t>();
  const std::size_t bytes =
      (length < 65000 ? 1 + length % 1500 : block_elements + length % 64 - 8) * type.bytes;
  std::minstd_rand random(reader.get<std::uint8_t>());
  const ConstBytes rest = std::as_bytes(std::span(input.substr(4)));

  const auto allocate = [&] { return pools()->pinned().allocate(bytes); };
  const Block base = allocate();
  const Block now = allocate();
  const Block target = allocate();
  for (std::size_t at = 0; at < bytes; ++at)
    base.data()[at] = now.data()[at] =
        static_cast<std::byte>(random() & (at % 2 == 0 ? 0xff : 0x87));
  for (std::size_t at = 0; at < rest.size(); ++at)
    now.data()[rest.size() >= bytes / 2 ? at % bytes : random() % bytes] ^= rest[at];
  const Bytes values = now.bytes().first(bytes);
  const auto is_rebuilt = [&] {
    const bool equal = std::ranges::equal(values, target.bytes().first(bytes));
    std::ranges::fill(target.bytes(), std::byte{0x5a});
    return equal;
  };

  const StepJob decoding{type, bytes, target.data(), base.data()};
  const auto decode_any = [&](ConstBytes code) {
    decode_steps_on_host(decoding, code);
    test::decode_as_on_gpu(decoding, code);
    decode_planes(type, code, target.bytes().first(bytes));
  };
  const auto damage = [&](std::vector<std::byte> code) {
    for (const std::byte flip : rest.first(std::min<std::size_t>(rest.size(), 6)))
      code[random() % std::min<std::size_t>(code.size(), random() % 2 == 0 ? 16 : unlimited)] ^=
          flip;
    decode_any(code);
  };
  decode_any(rest);

  const StepJob encoding{type, bytes, now.data(), base.data()};
  std::vector<std::byte> code(bytes + 64);
  const CodingResult steps = encode_steps_on_host(encoding, code);
  code.resize(steps.bytes);
  require(test::encode_as_on_gpu(encoding) == std::pair(code, steps.digest),
          "a GPU codes as the host does");
  require(decode_steps_on_host(decoding, code) == steps.digest && is_rebuilt(), "the host decodes");
  require(test::decode_as_on_gpu(decoding, code) == steps.digest && is_rebuilt(), "a GPU decodes");
  damage(code);

  code.resize(bytes + 64);
  const CodingResult planes = encode_planes(type, values, code);
  code.resize(planes.bytes);
  require(decode_planes(type, code, target.bytes().first(bytes)) == planes.digest && is_rebuilt(),
          "planes rebuild their values");
  damage(code);
}

}  // namespace repliq::fuzz
