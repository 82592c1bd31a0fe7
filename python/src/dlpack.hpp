#pragma once

#include <array>
#include <cstdint>

#include <nanobind/ndarray.h>

#include <repliq/dtype.hpp>

// The binary interface of DLPack 1. nanobind's own exchange takes no stream, and gives no say over
// the flags.
namespace repliq::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

enum DeviceType : std::int32_t { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };
inline constexpr std::uint64_t read_only = 1;
inline constexpr std::uint64_t is_copy = 2;
inline constexpr std::uint64_t padded = 4;

struct Managed {
  static constexpr const char* name = "dltensor_versioned";
  static constexpr const char* used_name = "used_dltensor_versioned";

  std::uint32_t major = 1;
  std::uint32_t minor = 1;
  void* owner = nullptr;
  void (*deleter)(Managed*) = nullptr;
  std::uint64_t flags = 0;
  Tensor tensor{};
};

/// From before version 1.
struct LegacyManaged {
  static constexpr const char* name = "dltensor";
  static constexpr const char* used_name = "used_dltensor";

  Tensor tensor{};
  void* owner = nullptr;
  void (*deleter)(LegacyManaged*) = nullptr;
};

struct Type {
  DType dtype;
  /// As NumPy and PyTorch call it.
  const char* name;
  std::uint8_t code;
};

/// In the order of DType.
inline constexpr std::array<Type, detail::dtype_count> types{{
    {DType::boolean, "bool", 6},
    {DType::f4, "float4_e2m1fn", 17},
    {DType::f6_e2m3, "float6_e2m3fn", 15},
    {DType::f6_e3m2, "float6_e3m2fn", 16},
    {DType::u8, "uint8", 1},
    {DType::i8, "int8", 0},
    {DType::f8_e5m2, "float8_e5m2", 12},
    {DType::f8_e4m3, "float8_e4m3fn", 10},
    {DType::f8_e8m0, "float8_e8m0fnu", 14},
    {DType::f8_e4m3fnuz, "float8_e4m3fnuz", 11},
    {DType::f8_e5m2fnuz, "float8_e5m2fnuz", 13},
    {DType::i16, "int16", 0},
    {DType::u16, "uint16", 1},
    {DType::f16, "float16", 2},
    {DType::bf16, "bfloat16", 4},
    {DType::i32, "int32", 0},
    {DType::u32, "uint32", 1},
    {DType::f32, "float32", 2},
    {DType::c64, "complex64", 5},
    {DType::f64, "float64", 2},
    {DType::i64, "int64", 0},
    {DType::u64, "uint64", 1},
}};

}  // namespace repliq::python::dlpack
