// The same training, in a job that outlives lost ranks. Kill any of its processes while it runs:
//   launch/run.sh --survive -n 3 build/bin/example_05_survive

#include <iostream>
#include <utility>

#include <fmt/core.h>

#include "descent.hpp"

namespace {

class Trainer {
 public:
  explicit Trainer(const std::filesystem::path& data)
      : training_(data, "train", training_images), test_(data, "t10k", test_images) {
    Network::initialize(model_);
  }

  void train(int steps) {
    while (step() < steps) {
      try {
        if (context_.should_regroup()) regroup();
        if (step() < steps) make_step(steps);
      } catch (const repliq::FatalError& error) {
        // Nothing of the step has been applied, on any rank that goes on.
        if (error.code() != repliq::ErrorCode::rank_lost) throw;
      }
    }
    if (context_.rank() == 0)
      fmt::print("test accuracy {:.2f}%\n", accuracy(network_, model_, test_));
  }

 private:
  std::int64_t& step() { return model_["step"].mutable_values<std::int64_t>()[0]; }

  void regroup() {
    using enum repliq::MulticastRole;
    if (!context_.regroup().newcomers.empty())
      repliq::multicast(model_, context_.is_newcomer() ? target : source);
  }

  void make_step(int steps) {
    const auto own =
        part_of(batches_.of(static_cast<int>(step())), context_.rank(), context_.ranks());
    gradients_.weight = static_cast<double>(own.size());
    // An average that has failed leaves its working copy invalid.
    if (!gradients_.copy.valid()) gradients_.copy.zero();
    if (!own.empty()) network_.run(model_, training_, own, &gradients_.copy);
    repliq::average({gradients_});
    context_.commit_step();
    // The rate falls to zero, so that the result hardly depends on when ranks were lost.
    const float left = 1 - static_cast<float>(step()) / static_cast<float>(steps);
    descend(model_, gradients_.copy, learning_rate * left);
    ++step();
    if (std::exchange(ranks_, context_.ranks()) != context_.ranks() && context_.rank() == 0)
      std::cout << "step " << step() << ": " << ranks_ << " ranks" << std::endl;
  }

  repliq::Context context_{{.devices = "host", .survive = true}};
  const FashionMnist training_;
  const FashionMnist test_;
  Network network_{context_};
  Batches batches_;
  /// As of the last step.
  int ranks_ = 0;
  repliq::WorkingCopy model_{context_, context_.device(0), model_layout()};
  repliq::Contribution gradients_{{context_, context_.device(0), Network::layout()}};
};

}  // namespace

/// Its arguments are the number of epochs, and the folder of the dataset.
int main(int argc, char** argv) try {
  Trainer(argc > 2 ? argv[2] : default_data)
      .train((argc > 1 ? std::stoi(argv[1]) : 3) * steps_per_epoch);
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
