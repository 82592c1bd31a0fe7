#pragma once

#include <array>
#include <cstdint>

#include <dlpack/dlpack.h>

#include <repliq/dtype.hpp>

// nanobind's own exchange of arrays takes no stream, and gives no say over the flags.
namespace repliq::python::dlpack {

/// What a capsule of that kind of tensor is called, before and after a consumer has taken it.
template <class Managed>
inline constexpr std::array<const char*, 2> capsule_names{"dltensor", "used_dltensor"};
template <>
inline constexpr std::array<const char*, 2> capsule_names<DLManagedTensorVersioned>{
    "dltensor_versioned", "used_dltensor_versioned"};

struct Type {
  DType dtype;
  /// As NumPy and PyTorch call it.
  const char* name;
  std::uint8_t code;
};

/// In the order of DType.
inline constexpr auto types = std::to_array<Type>({
    {DType::boolean, "bool", kDLBool},
    {DType::f4, "float4_e2m1fn", kDLFloat4_e2m1fn},
    {DType::f6_e2m3, "float6_e2m3fn", kDLFloat6_e2m3fn},
    {DType::f6_e3m2, "float6_e3m2fn", kDLFloat6_e3m2fn},
    {DType::u8, "uint8", kDLUInt},
    {DType::i8, "int8", kDLInt},
    {DType::f8_e5m2, "float8_e5m2", kDLFloat8_e5m2},
    {DType::f8_e4m3, "float8_e4m3fn", kDLFloat8_e4m3fn},
    {DType::f8_e8m0, "float8_e8m0fnu", kDLFloat8_e8m0fnu},
    {DType::f8_e4m3fnuz, "float8_e4m3fnuz", kDLFloat8_e4m3fnuz},
    {DType::f8_e5m2fnuz, "float8_e5m2fnuz", kDLFloat8_e5m2fnuz},
    {DType::i16, "int16", kDLInt},
    {DType::u16, "uint16", kDLUInt},
    {DType::f16, "float16", kDLFloat},
    {DType::bf16, "bfloat16", kDLBfloat},
    {DType::i32, "int32", kDLInt},
    {DType::u32, "uint32", kDLUInt},
    {DType::f32, "float32", kDLFloat},
    {DType::c64, "complex64", kDLComplex},
    {DType::f64, "float64", kDLFloat},
    {DType::i64, "int64", kDLInt},
    {DType::u64, "uint64", kDLUInt},
});

}  // namespace repliq::python::dlpack
