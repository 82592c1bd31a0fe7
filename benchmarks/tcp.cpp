// The TCP endpoint between two hosts: against the same work over MPI, and against a plain socket.

#include <algorithm>

#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include "harness.hpp"
#include "model.hpp"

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

/// Collective. Joins two ranks on virtual hosts, the first of which is host1.
int connect_plainly() {
  addrinfo* place = nullptr;
  require(ranks() == 2 && getaddrinfo("host1", "7000", nullptr, &place) == 0, "two virtual hosts");
  const int own = socket(place->ai_family, SOCK_STREAM, 0);
  if (rank() == 0)
    require(bind(own, place->ai_addr, place->ai_addrlen) == 0 && listen(own, 1) == 0, "a port");
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() == 1) require(connect(own, place->ai_addr, place->ai_addrlen) == 0, "a connection");
  freeaddrinfo(place);
  return rank() == 0 ? accept(own, nullptr, nullptr) : own;
}

void loopback() {
  Contexts contexts;
  Weights weights(Model::gpt2());
  const int peer = connect_plainly();
  const auto over_socket = [&] {
    for (std::span<std::byte> rest = weights.bytes(); !rest.empty();) {
      const ssize_t moved = rank() == 0 ? write(peer, rest.data(), rest.size())
                                        : read(peer, rest.data(), rest.size());
      require(moved > 0, "the socket to work");
      rest = rest.subspan(moved);
    }
  };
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
