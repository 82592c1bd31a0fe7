#pragma once

/// Marks a function that GPU kernels share with the host.
#ifdef __CUDACC__
#define REPLIQ_HOST_DEVICE __host__ __device__
#else
#define REPLIQ_HOST_DEVICE
#endif
