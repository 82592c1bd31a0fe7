#pragma once

/// Marks a function that GPU kernels share with the host.
#ifdef __CUDACC__
#define REPLIQ_HOST_DEVICE __host__ __device__
#else
#define REPLIQ_HOST_DEVICE
#endif

/// Each goes before a loop. A GPU keeps the arrays of an unrolled one in registers.
#ifdef __CUDA_ARCH__
#define REPLIQ_UNROLL _Pragma("unroll")
#define REPLIQ_NO_UNROLL _Pragma("unroll 1")
#else
#define REPLIQ_UNROLL
#define REPLIQ_NO_UNROLL
#endif
