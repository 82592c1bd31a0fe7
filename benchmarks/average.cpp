#include <algorithm>
#include <cmath>

#include <fmt/core.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {
namespace {

std::span<float> floats_at(void* start, std::size_t bytes) {
  return {static_cast<float*>(start), bytes / sizeof(float)};
}

/// Gradients in a working copy, and the same in a flat buffer for plain MPI.
class Gradients {
 public:
  Gradients(const Model& model, bool lent) : model_(model), copy_(make_copy(lent)) {
    for (const auto& [name, array] : copy_.arrays())
      ours_.push_back(floats_at(array.mutable_data(), array.bytes()));
    for (const Model::Part& part : model_.parts)
      plain_.push_back(floats_at(flat_.data() + part.offset, part.bytes));
  }

  void compare(const std::string& name, int rounds) {
    const std::span<float> all = floats_at(flat_.data(), model_.bytes);
    std::vector<std::span<float>> chunks;
    constexpr std::size_t chunk = (1 << 20) / sizeof(float);
    for (std::size_t at = 0; at < all.size(); at += chunk)
      chunks.push_back(all.subspan(at, std::min(chunk, all.size() - at)));
    const auto prepare = [&] {
      ++generation_;
      for (const Parts* parts : {&ours_, &plain_}) {
        for (const std::span<float> part : *parts) {
          for (std::size_t at = 0; at < part.size(); ++at)
            part[at] = value(at, static_cast<float>(rank()));
        }
      }
    };
    report(name, race(rounds, prepare,
                      {{"repliq", [&] { repliq::average(copy_); }, [&] { check_means(ours_); }},
                       all_reduce("one MPI_Allreduce per array", plain_),
                       all_reduce("one flat MPI_Allreduce", {all}),
                       all_reduce("MPI_Allreduce in 1 MiB chunks", chunks)}));
  }

 private:
  using Parts = std::vector<std::span<float>>;

  repliq::WorkingCopy make_copy(bool lent) {
    const repliq::WorkingCopy borrowed(context_, model_.views(own_.data()));
    return lent ? borrowed : borrowed.zeros_like();
  }
  float value(std::size_t at, float replica) const {
    return static_cast<float>(static_cast<int>(at & 1023) + generation_) + replica;
  }
  void check_means(const Parts& parts) const {
    const float mean_rank = static_cast<float>(ranks() - 1) / 2;
    for (const std::span<float> part : parts) {
      int wrong = 0;
      for (std::size_t at = 0; at < part.size(); ++at)
        wrong |= static_cast<int>(!(std::abs(part[at] - value(at, mean_rank)) < 0.01F));
      require(wrong == 0, "the mean");
    }
  }
  Contender all_reduce(const std::string& name, const Parts& parts) const {
    const auto run = [parts] {
      const float scale = 1.0F / static_cast<float>(ranks());
      for (const std::span<float> part : parts) {
        MPI_Allreduce(MPI_IN_PLACE, part.data(), static_cast<int>(part.size()), MPI_FLOAT, MPI_SUM,
                      MPI_COMM_WORLD);
        for (float& element : part) element *= scale;
      }
    };
    return {name, run, [this] { check_means(plain_); }};
  }

  Model model_;
  repliq::Context context_{{.devices = "host"}};
  HostBuffer flat_{model_.bytes};
  HostBuffer own_{model_.bytes};
  repliq::WorkingCopy copy_;
  Parts ours_;
  Parts plain_;
  int generation_ = 0;
};

std::string on_ranks(std::string_view name) {
  return fmt::format("average.{}.{}ranks", name, ranks());
}

void resnet50() { Gradients(Model::resnet50(), false).compare(on_ranks("resnet50"), 9); }
void gpt2() { Gradients(Model::gpt2(), false).compare(on_ranks("gpt2"), 5); }
void lent() { Gradients(Model::resnet50(), true).compare(on_ranks("lent"), 9); }
void hosts() { Gradients(Model::resnet50(), false).compare("average.resnet50.2hosts", 3); }

void scalar() {
  repliq::Context context({.devices = "host"});
  const repliq::WorkingCopy copy(context, context.device(0), {{"loss", repliq::DType::f32, {}}});
  float& ours = *static_cast<float*>(copy["loss"].mutable_data());
  float plain = 0;
  const std::size_t calls = check_only() ? 3 : 500;
  const auto contender = [&](const std::string& name, float& value,
                             const std::function<void()>& average) {
    const auto run = [calls, &value, average] {
      for (std::size_t call = 0; call < calls; ++call) {
        value = static_cast<float>(2 * rank());
        average();
      }
    };
    return Contender{name, run, [&value] {
                       require(std::abs(value + 1 - static_cast<float>(ranks())) < 0.01F,
                               "the mean");
                     }};
  };
  const std::vector<double> times = nanoseconds_each(
      calls, {contender("repliq", ours, [&] { repliq::average(copy); }),
              contender("MPI_Allreduce", plain, [&] {
                MPI_Allreduce(MPI_IN_PLACE, &plain, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
                plain /= static_cast<float>(ranks());
              })});
  report({on_ranks("scalar"), times[0] / 1e3, times[1] / 1e3, "MPI_Allreduce", "us"});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv,
                         {{"resnet50", bench::resnet50},
                          {"gpt2", bench::gpt2},
                          {"lent", bench::lent},
                          {"scalar", bench::scalar},
                          {"hosts", bench::hosts}});
}
