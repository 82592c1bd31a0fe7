#include <ctime>
#include <shared_mutex>
#include <thread>

#include "readers.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;
using repliq::Sync;

/// A model whose every element changes. Every rank makes the same changes.
struct Noise {
  explicit Noise(Model shapes) : model(std::move(shapes)) { change(); }
  void change() { fill({values.data(), model.bytes}, 0, ++generation); }

  const Model model;
  const HostBuffer values{model.bytes};
  std::uint32_t generation = 0;
};

void fresh_read() {
  repliq::Context context({.devices = "host"});
  repliq::Store store(context, "weights", {.mode = Sync::lazy});
  const Model model = Model::gpt2();
  const float value = 7;
  std::vector<repliq::NamedArray> arrays;
  for (const Model::Part& part : model.parts) {
    arrays.push_back({part.name, repliq::Array::borrow(&value, repliq::DType::f32, {1, 1})});
  }
  store.broadcast(arrays, ranks() - 1);
  std::vector<repliq::DeviceLocalArray> handles;
  for (const Model::Part& part : model.parts) handles.push_back(store.array(part.name));

  // Only rank 0 reads, so that it has a core to itself.
  const std::size_t passes = check_only() || rank() != 0 ? 1 : 5000;
  const std::size_t reads = passes * handles.size();
  double sum = 0;
  const auto each_array = [&](auto read) {
    const auto run = [&, read] {
      float local = 0;
      for (std::size_t pass = 0; pass < passes; ++pass) {
        for (std::size_t i = 0; i < handles.size(); ++i) local += read(i);
      }
      sum = local;
    };
    return Contender{"", run, [&] { require(std::exchange(sum, 0) == 7.0 * reads, "the values"); }};
  };
  const auto first = [](const repliq::Array& array) {
    return *static_cast<const float*>(array.data());
  };
  std::shared_mutex mutex;
  std::vector<std::shared_ptr<float>> shared(handles.size());
  for (auto& pointer : shared) pointer = std::make_shared<float>(value);
  const auto times = nanoseconds_each(
      reads, {each_array([&](std::size_t i) { return first(handles[i].get()); }),
              each_array([&](std::size_t i) { return first(store.get(model.parts[i].name)); }),
              each_array([&](std::size_t i) {
                return *(std::shared_lock(mutex), std::shared_ptr(shared[i]));
              })});
  const std::string baseline = "a shared_mutex read lock and a shared_ptr copy";
  report({"lazy.fresh_read", times[0], times[2], baseline, "ns"});
  report({"lazy.fresh_read.by_name", times[1], times[2], baseline, "ns"});
}

void idle() {
  repliq::Context context({.devices = "host"});
  const repliq::Store store(context, "weights", {.mode = Sync::lazy});
  const auto cpu_seconds = [] { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; };
  const auto span = check_only() ? 10ms : 5000ms;
  std::this_thread::sleep_for(span / 10);
  const double before = cpu_seconds();
  std::this_thread::sleep_for(span);
  const double share = (cpu_seconds() - before) / std::chrono::duration<double>(span).count();
  report({"lazy.idle", 100 * share, 2, "the budget", "% CPU"});
}

void commit_cost() {
  repliq::Context context({.devices = "host"});
  const std::vector<float> values(16);
  const auto store_of = [&](int count) {
    repliq::Store store(context, std::to_string(count), {.mode = Sync::lazy});
    std::vector<repliq::NamedArray> arrays;
    arrays.reserve(count);
    for (int i = 0; i < count; ++i)
      arrays.push_back({std::to_string(i), repliq::Array::borrow(values)});
    store.broadcast(arrays, 0);
    // A round trip, so that the reader's and the progress threads' work counts too.
    const auto run = [&, store]() mutable {
      for (int i = 0; i < 100; ++i) {
        if (rank() == 0) store.set(std::to_string(i), repliq::Array::borrow(values));
        store.sync();
      }
    };
    return Contender{"", run, [store] { require(store.version() % 100 == 1, "every version"); }};
  };
  const auto times =
      nanoseconds_each(100 * 1000, {store_of(check_only() ? 200 : 100'000), store_of(100)});
  report({"lazy.commit.100000arrays", times[0], times[1], "the same in a store of 100", "us"});
}

void reads() {
  Noise noise(Model::gpt2(repliq::DType::f32));
  Readers readers(noise.model, Sync::lazy);
  const HostBuffer received(noise.model.bytes);
  const auto timings = race(3, [&] { noise.change(); },
                            {readers.of(noise.values, "h.5."), readers.of(noise.values),
                             flat_broadcast(noise.values, received, noise.model.bytes)});
  report("lazy.partial.2hosts", {timings[0], timings[2]});
  report("lazy.full.2hosts", {timings[1], timings[2]});
}

void small() {
  Noise noise(Model::uniform(check_only() ? 100 : 10'000, 256));
  Readers lazy(noise.model, Sync::lazy);
  Readers immediate(noise.model, Sync::immediate);
  Contender pushed = immediate.of(noise.values);
  pushed.name = "immediate mode";
  report("lazy.small.2hosts", race(15, [&] { noise.change(); }, {lazy.of(noise.values), pushed}));
}

void relay() {
  const Noise noise(Model::gpt2(repliq::DType::f32));
  Readers readers(noise.model, Sync::lazy);
  report({"relay.egress.4hosts", megabytes_sent(readers.of(noise.values)),
          static_cast<double>(noise.model.bytes) / 1e6, "one model", "MB"});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_case(argc, argv,
                  {{"fresh_read", fresh_read},
                   {"idle", idle},
                   {"commit", commit_cost},
                   {"reads", reads},
                   {"small", small},
                   {"relay", relay}},
                  MPI_THREAD_MULTIPLE);
}
