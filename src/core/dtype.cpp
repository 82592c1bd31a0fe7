#include <array>

#include <repliq/dtype.hpp>

#include "core/fail.hpp"

namespace repliq {
namespace {

struct Traits {
  std::string_view name;
  std::size_t bits;
};

// In the order of the enumerators.
constexpr std::array<Traits, detail::dtype_count> all_traits{{
    {"BOOL", 8},        {"F4", 4},      {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"U8", 8},
    {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
    {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
    {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
    {"I64", 64},        {"U64", 64},
}};

const Traits& traits(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= all_traits.size()) detail::reject("{} is not a dtype", index);
  return all_traits[index];
}

}  // namespace

std::size_t bits(DType dtype) { return traits(dtype).bits; }

std::string_view to_string(DType dtype) { return traits(dtype).name; }

std::optional<DType> parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < all_traits.size(); ++i) {
    if (all_traits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace repliq
