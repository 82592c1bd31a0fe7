#pragma once

#include <cstdlib>
#include <random>
#include <string>

#include <fmt/core.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {

/// A model's weights before and after a step.
class Step {
 public:
  Step(const std::string& size, repliq::DType dtype)
      : model(check_only() ? Model::gpt2(dtype)
                           : Model::of_checkpoint(path_of(size, dtype, "after"))) {
    if (!check_only()) {
      model.read(path_of(size, dtype, "before"), before.data());
      model.read(path_of(size, dtype, "after"), after.data());
      return;
    }
    std::minstd_rand random(1);
    for (std::size_t at = 0; at < model.bytes; ++at) {
      before.data()[at] = static_cast<std::byte>(random() % 16);
      after.data()[at] = before.data()[at] ^ static_cast<std::byte>(at % 400 == 0);
    }
  }

  const Model model;
  const HostBuffer before{model.bytes};
  const HostBuffer after{model.bytes};
  const HostBuffer received{model.bytes};

  double megabytes() const { return static_cast<double>(model.bytes) / 1e6; }

 private:
  static std::string path_of(const std::string& size, repliq::DType dtype,
                             const std::string& moment) {
    const char* folder = std::getenv("BENCH_STEPS");  // NOLINT(concurrency-mt-unsafe)
    require(folder != nullptr, "BENCH_STEPS");
    return fmt::format("{}/{}/{}.{}.safetensors", folder, size,
                       dtype == repliq::DType::f32 ? "fp32" : "bf16", moment);
  }
};

}  // namespace bench
