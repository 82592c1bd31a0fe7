#pragma once

#include "device/cuda/step_decoder.hpp"
#include "device/cuda/step_encoder.hpp"

// The kernels of the step codec, run on the host with the code that a GPU runs.
namespace sim {

void run_encode_kernel(const repliq::detail::EncodeArgs& args, std::size_t blocks);
void run_join_kernel(const repliq::detail::EncodeArgs& args, std::size_t blocks);
void run_decode_kernel(const repliq::detail::DecodeArgs& args, std::size_t blocks);

}  // namespace sim
