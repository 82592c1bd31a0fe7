// Data-parallel training on Fashion-MNIST, which resumes on any number of ranks and devices:
//   mpirun -np 4 build/bin/example_05_training --checkpoint fashion.safetensors

#include <chrono>
#include <iostream>

#include <CLI/CLI.hpp>
#include <fmt/core.h>

#include "descent.hpp"

namespace {

using repliq::DType;
using repliq::WorkingCopy;
using Clock = std::chrono::steady_clock;

struct Flags {
  std::filesystem::path data = default_data;
  std::filesystem::path checkpoint;
  std::string devices = "host";
  int steps = 3 * steps_per_epoch;
  int save_every = steps_per_epoch;
  int average_every = 0;
};

void train(const Flags& flags) {
  repliq::Context context({.devices = flags.devices});
  const FashionMnist training(flags.data, "train", training_images);
  const FashionMnist test(flags.data, "t10k", test_images);
  Network network(context);

  std::vector<repliq::Contribution> models;
  std::vector<repliq::Contribution> gradients;
  std::vector<repliq::Contribution> losses;
  for (const repliq::Device device : context.devices()) {
    models.push_back({{context, device, model_layout()}});
    gradients.push_back({{context, device, Network::layout()}});
    losses.push_back({{context, device, {{"loss", DType::f64, {}}}}});
  }
  const WorkingCopy& model = models[0].copy;

  // Only rank 0 need see the checkpoint, so it decides.
  repliq::Store store(context, "model");
  if (context.rank() == 0 && !exists(flags.checkpoint)) {
    Network::initialize(model);
    model.commit(store);
  }
  if (store.sync().version == 0) repliq::load(store, flags.checkpoint);
  for (repliq::Contribution& each : models) each.copy.pull(store);

  const int first_step = static_cast<int>(model["step"].values<std::int64_t>()[0]);
  if (context.rank() == 0 && first_step > 0) fmt::print("resuming after step {}\n", first_step);
  Batches batches;
  double samples_seen = 0;
  Clock::time_point since = Clock::now();
  for (repliq::Contribution& each : models) each.weight = 0;

  for (int step = first_step; step < flags.steps;) {
    const auto batch = batches.of(step);
    samples_seen += static_cast<double>(batch.size());
    ++step;

    for (std::size_t device = 0; device < models.size(); ++device) {
      const auto own =
          part_of(part_of(batch, context.rank(), context.ranks()), device, models.size());
      models[device].weight += gradients[device].weight = static_cast<double>(own.size());
      if (own.empty()) continue;
      const repliq::DeviceScope scope(context, context.devices()[device]);
      losses[device].copy["loss"].mutable_values<double>()[0] +=
          network.run(models[device].copy, training, own, &gradients[device].copy).loss;
    }
    if (flags.average_every == 0) repliq::average(gradients);
    for (std::size_t device = 0; device < models.size(); ++device) {
      if (flags.average_every == 0 || gradients[device].weight > 0)
        descend(models[device].copy, gradients[device].copy);
      models[device].copy["step"].mutable_values<std::int64_t>()[0] = step;
    }

    const bool reports = step % steps_per_epoch == 0 || step == flags.steps;
    const bool saves =
        !flags.checkpoint.empty() && (step % flags.save_every == 0 || step == flags.steps);
    if (flags.average_every > 0 && (step % flags.average_every == 0 || reports || saves)) {
      repliq::average(models);
      for (repliq::Contribution& each : models) each.weight = 0;
    }
    if (saves) {
      if (context.rank() == store.writer()) model.commit(store);
      repliq::save_all(store, flags.checkpoint);
    }
    if (!reports) continue;

    const std::chrono::duration<double> time = Clock::now() - since;
    if (!repliq::verify(models).mismatches.empty())
      throw std::runtime_error("the replicas have drifted apart");
    repliq::sum(losses);
    if (context.rank() == 0) {
      fmt::print("step {}: loss {:.4f}, test accuracy {:.2f}%, {:.0f} samples/s\n", step,
                 losses[0].copy["loss"].values<double>()[0] / samples_seen,
                 accuracy(network, model, test), samples_seen / time.count());
      std::cout.flush();
    }
    for (repliq::Contribution& each : losses) each.copy.zero();
    samples_seen = 0;
    since = Clock::now();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  Flags flags;
  CLI::App app("Trains a 784-256-10 network on Fashion-MNIST.");
  app.option_defaults()->always_capture_default();
  app.add_option("--data", flags.data, "The folder of the dataset");
  app.add_option("--checkpoint", flags.checkpoint, "A file to save to, and to resume from");
  app.add_option("--devices", flags.devices, "host, or host:N");
  app.add_option("--steps", flags.steps, "The step to stop after")->check(CLI::PositiveNumber);
  app.add_option("--save-every", flags.save_every, "Steps between saves")
      ->check(CLI::PositiveNumber);
  app.add_option("--average-every", flags.average_every,
                 "Average parameters every so many steps, and not gradients")
      ->check(CLI::PositiveNumber);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  train(flags);
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
