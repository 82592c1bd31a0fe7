#pragma once

#include <numeric>

#include "network.hpp"

// Gradient descent with momentum, on batches that are the same on any layout and after any restart.

constexpr const char* default_data = "/usr/share/datasets/fashion-mnist";
constexpr int training_images = 60'000;
constexpr int test_images = 10'000;
constexpr int global_batch = 128;
constexpr int steps_per_epoch = (training_images + global_batch - 1) / global_batch;
constexpr float learning_rate = 0.05F;
constexpr float momentum = 0.9F;

class Batches {
 public:
  std::span<const int> of(int step) {
    if (epoch_ != step / steps_per_epoch) {
      epoch_ = step / steps_per_epoch;
      std::iota(order_.begin(), order_.end(), 0);
      std::ranges::shuffle(order_, std::mt19937(epoch_));
    }
    const int start = step % steps_per_epoch * global_batch;
    return std::span(order_).subspan(start, std::min(global_batch, training_images - start));
  }

 private:
  int epoch_ = -1;
  std::vector<int> order_ = std::vector<int>(training_images);
};

/// Parameters and optimizer state are one model. The step is equal everywhere, so an average keeps
/// it.
inline std::vector<repliq::ArrayInfo> model_layout() {
  std::vector<repliq::ArrayInfo> layout = Network::layout();
  std::ranges::copy(Network::layout("velocity."), std::back_inserter(layout));
  layout.push_back({"step", repliq::DType::i64, {}});
  return layout;
}

inline std::span<const int> part_of(std::span<const int> all, std::size_t part, std::size_t parts) {
  return all.first(all.size() * (part + 1) / parts).subspan(all.size() * part / parts);
}

inline void descend(const repliq::WorkingCopy& model, const repliq::WorkingCopy& gradients,
                    float rate = learning_rate) {
  for (const auto& [name, gradient] : gradients.arrays()) {
    float* parameter = Network::floats(model[name]).data();
    float* velocity = Network::floats(model["velocity." + name]).data();
    for (const float slope : Network::floats(gradient)) {
      *velocity = momentum * *velocity + slope;
      *parameter++ -= rate * *velocity++;
    }
  }
}

/// In per cent.
inline double accuracy(Network& network, const repliq::WorkingCopy& model,
                       const FashionMnist& test) {
  std::vector<int> all(test_images);
  std::iota(all.begin(), all.end(), 0);
  return 100 * network.run(model, test, all).correct / test_images;
}
