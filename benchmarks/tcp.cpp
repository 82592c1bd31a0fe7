// The TCP endpoint between two hosts: against the same work over MPI, and against a plain socket.

#include <algorithm>

#include "harness.hpp"
#include "model.hpp"
#include "plain_socket.hpp"

namespace bench {
namespace {

/// The same ranks twice.
struct Contexts {
  repliq::Context over_mpi{{.devices = "host", .deltas = repliq::Deltas::off}};
  repliq::Context over_tcp{
      {.devices = "host",
       .deltas = repliq::Deltas::off,
       .all_gather = [this](const std::string& own) { return over_mpi.all_gather(own); }}};
};

/// A model that rank 0 changes before each round.
class Weights {
 public:
  explicit Weights(Model model) : model_(std::move(model)) {}

  void change() {
    ++generation_;
    if (rank() == 0) fill(bytes(), 0, generation_);
  }
  std::span<std::byte> bytes() const { return {buffer_.data(), model_.bytes}; }
  void check_buffer() const { check(bytes(), 0, generation_); }

  Contender broadcast(const std::string& name, repliq::Context& context) const {
    repliq::Store store(context, "weights");
    return {name, [this, store]() mutable { store.broadcast(model_.views(buffer_.data()), 0); },
            [this, store] {
              for (const Model::Part& part : model_.parts)
                check(std::as_bytes(store.get(part.name).values<float>()), part.offset,
                      generation_);
            }};
  }

 private:
  Model model_;
  HostBuffer buffer_{model_.bytes};
  std::uint32_t generation_ = 0;
};

void broadcast() {
  Contexts contexts;
  Weights weights(Model::gpt2());
  report("broadcast.gpt2.tcp.2hosts",
         race(3, [&] { weights.change(); },
              {weights.broadcast("repliq", contexts.over_tcp),
               weights.broadcast("repliq over MPI", contexts.over_mpi)}));
}

void average() {
  Contexts contexts;
  const Model model = Model::resnet50();
  const HostBuffer shapes(model.bytes);
  std::vector<std::pair<repliq::Context*, repliq::WorkingCopy>> copies;
  const auto contender = [&](const std::string& name, repliq::Context& context) -> Contender {
    const repliq::WorkingCopy copy =
        repliq::WorkingCopy(context, model.views(shapes.data())).zeros_like();
    copies.emplace_back(&context, copy);
    return {name, [copy] { repliq::average(copy); },
            [copy] {
              for (const repliq::NamedArray& array : copy.arrays()) {
                const auto is_mean = [mean = static_cast<float>(ranks() - 1)](float value) {
                  return value == mean;
                };
                require(std::ranges::all_of(array.value.values<float>(), is_mean), "the mean");
              }
            }};
  };
  const auto prepare = [&] {
    for (const auto& [context, copy] : copies) {
      for (const repliq::NamedArray& array : copy.arrays())
        context->memory().fill(array.value, 2 * rank());
    }
  };
  report("average.resnet50.tcp.2hosts", race(3, prepare,
                                             {contender("repliq", contexts.over_tcp),
                                              contender("repliq over MPI", contexts.over_mpi)}));
}

void loopback() {
  Contexts contexts;
  Weights weights(Model::gpt2());
  const PlainSocket socket;
  const auto over_socket = [&] { socket.move(weights.bytes()); };
  report("tcp.loopback",
         race(5, [&] { weights.change(); },
              {weights.broadcast("repliq", contexts.over_tcp),
               {"a plain socket without TLS", over_socket, [&] { weights.check_buffer(); }}}));
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv,
                         {{"broadcast", bench::broadcast},
                          {"average", bench::average},
                          {"loopback", bench::loopback}});
}
