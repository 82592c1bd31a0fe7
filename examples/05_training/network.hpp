#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <span>

#include <cblas.h>

#include <repliq/repliq.hpp>

#include "fashion_mnist.hpp"

/// 784 inputs, 256 rectified units, and a softmax over 10 classes. It runs on host devices.
class Network {
 public:
  static constexpr int inputs = FashionMnist::pixels;
  static constexpr int hidden = 256;
  static constexpr int outputs = FashionMnist::classes;

  /// Summed over a batch.
  struct Score {
    double loss = 0;
    double correct = 0;
  };

  static std::vector<repliq::ArrayInfo> layout(const std::string& prefix = "") {
    return {{prefix + "hidden.weight", f32, {hidden, inputs}},
            {prefix + "hidden.bias", f32, {hidden}},
            {prefix + "output.weight", f32, {outputs, hidden}},
            {prefix + "output.bias", f32, {outputs}}};
  }
  static void initialize(const repliq::WorkingCopy& parameters) {
    std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): every run is the same.
    for (const char* name : {"hidden.weight", "output.weight"}) {
      const float bound = std::sqrt(1.0F / static_cast<float>(parameters[name].shape()[1]));
      for (float& weight : floats(parameters[name]))
        weight = std::uniform_real_distribution(-bound, bound)(random);
    }
  }

  explicit Network(const repliq::Context& context) : roles_(context) {
    roles_.set(Role::activations, "activations");
    roles_.set(Role::deltas, "deltas");
  }

  /// Scores the samples. If `gradients` are given, they get those of the mean loss.
  Score run(const repliq::WorkingCopy& parameters, const FashionMnist& data,
            std::span<const int> samples, const repliq::WorkingCopy* gradients = nullptr) {
    const repliq::WorkspaceScope forward = roles_.open(Role::activations);
    const int batch = static_cast<int>(samples.size());
    const repliq::Array input = roles_.allocate(Role::activations, f32, {batch, inputs});
    for (float* pixel = floats(input).data(); const int sample : samples) {
      for (const int level : std::span(data.images).subspan(std::size_t{inputs} * sample, inputs))
        *pixel++ = static_cast<float>(level) / 255;
    }
    const repliq::Array units = layer(parameters, "hidden", input);
    for (float& unit : floats(units)) unit = std::max(unit, 0.0F);
    const repliq::Array logits = layer(parameters, "output", units);

    Score score;
    for (int row = 0; row < batch; ++row) {
      const std::span<float> values = floats(logits).subspan(std::size_t{outputs} * row, outputs);
      const int label = data.labels[samples[row]];
      const float largest = std::ranges::max(values);
      score.correct += values[label] == largest ? 1 : 0;
      float total = 0;
      for (float& value : values) total += value = std::exp(value - largest);
      score.loss -= std::log(values[label] / total);
      values[label] -= total;
      for (float& value : values) value /= total * static_cast<float>(batch);  // Now the gradient.
    }
    if (gradients == nullptr) return score;

    const repliq::WorkspaceScope backward = roles_.open(Role::deltas);
    const repliq::Array deltas = roles_.allocate(Role::deltas, f32, {batch, hidden});
    differentiate(*gradients, "output", logits, units);
    multiply(deltas, logits, parameters["output.weight"]);
    for (const float* unit = floats(units).data(); float& delta : floats(deltas))
      delta = *unit++ > 0 ? delta : 0;
    differentiate(*gradients, "hidden", deltas, input);
    return score;
  }

  static std::span<float> floats(const repliq::Array& array) {
    return array.mutable_values<float>();
  }

 private:
  enum class Role { activations, deltas };
  static constexpr repliq::DType f32 = repliq::DType::f32;

  /// Either factor may be a transposed view.
  static void multiply(const repliq::Array& product, const repliq::Array& a,
                       const repliq::Array& b) {
    const auto order = [](const repliq::Array& m) {
      return m.contiguous() ? CblasNoTrans : CblasTrans;
    };
    const auto extent = [](const repliq::Array& m, int dim) {
      return static_cast<int>(m.shape()[dim]);
    };
    const auto pitch = [&](const repliq::Array& m) { return extent(m, m.contiguous() ? 1 : 0); };
    cblas_sgemm(CblasRowMajor, order(a), order(b), extent(a, 0), extent(b, 1), extent(a, 1), 1,
                static_cast<const float*>(a.data()), pitch(a), static_cast<const float*>(b.data()),
                pitch(b), 0, floats(product).data(), pitch(product));
  }

  repliq::Array layer(const repliq::WorkingCopy& parameters, const std::string& name,
                      const repliq::Array& input) {
    const std::span<float> bias = floats(parameters[name + ".bias"]);
    repliq::Array output =
        roles_.allocate(Role::activations, f32, {input.shape()[0], std::ssize(bias)});
    multiply(output, input, parameters[name + ".weight"].transpose());
    for (std::size_t at = 0; float& value : floats(output)) value += bias[at++ % bias.size()];
    return output;
  }

  static void differentiate(const repliq::WorkingCopy& gradients, const std::string& name,
                            const repliq::Array& deltas, const repliq::Array& input) {
    multiply(gradients[name + ".weight"], deltas.transpose(), input);
    const std::span<float> bias = floats(gradients[name + ".bias"]);
    std::ranges::fill(bias, 0);
    for (std::size_t at = 0; const float delta : floats(deltas)) bias[at++ % bias.size()] += delta;
  }

  repliq::WorkspaceManager<Role> roles_;
};
