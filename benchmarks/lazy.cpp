#include <cstring>
#include <ctime>
#include <random>
#include <shared_mutex>
#include <thread>

#include <fmt/core.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {
namespace {

using namespace std::chrono_literals;
using repliq::Sync;

/// A model on rank 0, and ways to get its newest values to the other ranks.
class Follow {
 public:
  Follow(Model shapes, Sync mode)
      : model(std::move(shapes)),
        context_({.devices = "host"}),
        store_(context_, "weights", {.mode = mode}) {
    change_all();
  }

  // Every rank makes the same changes, so that it knows what to expect.
  void change_all() { fill({values_.data(), model.bytes}, 0, 0x10001 * ++generation_); }
  /// Moves one 16-bit element in 100, at random, by one or two steps.
  void change_few() {
    auto* elements = reinterpret_cast<std::uint16_t*>(values_.data());
    for (std::size_t at = gap_(random_); at < model.bytes / 2; at += 1 + gap_(random_)) {
      elements[at] += std::array{-2, -1, 1, 2}[random_() % 4];
    }
  }

  /// From before the commit until each reader has read the arrays whose names start with `prefix`.
  Contender ours(const std::string& prefix = "") {
    std::vector<std::string> names;
    for (const Model::Part& part : model.parts) {
      if (part.name.starts_with(prefix)) names.push_back(part.name);
    }
    const auto run = [this, names] {
      ++version_;
      if (rank() == 0) {
        repliq::Transaction change = store_.begin();
        for (const auto& [name, value] : arrays_) change.set(name, value);
        change.commit();
      }
      if (store_.mode() == Sync::immediate) store_.sync();
      require(store_.wait_for(version_, 60s), "the new version");
      const repliq::Snapshot snapshot = store_.snapshot();
      snapshot.prefetch(names).wait();
      for (const std::string& name : names)
        touch(snapshot.get(name).data(), snapshot.get(name).bytes());
      rest_until_all_are_done();
    };
    const auto check = [this, prefix] {
      for (const Model::Part& part : model.parts) {
        if (!part.name.starts_with(prefix)) continue;
        require(std::memcmp(store_.get(part.name).data(), values_.data() + part.offset,
                            part.bytes) == 0,
                "the writer's bytes");
      }
      MPI_Barrier(MPI_COMM_WORLD);
    };
    return {"repliq", run, check};
  }

  Contender flat() {
    std::byte* buffer = rank() == 0 ? values_.data() : received_.data();
    const auto run = [=, this] {
      MPI_Bcast(buffer, static_cast<int>(model.bytes), MPI_BYTE, 0, MPI_COMM_WORLD);
      touch(buffer, model.bytes);
    };
    return {"one flat MPI_Bcast", run, [=, this] {
              require(std::memcmp(buffer, values_.data(), model.bytes) == 0, "the root's bytes");
            }};
  }

  /// What this host's link sends for one more version.
  double megabytes_sent() {
    const Contender once = ours();
    MPI_Barrier(MPI_COMM_WORLD);
    const double before = link_bytes_sent();
    once.run();
    const double sent = link_bytes_sent() - before;
    once.check();
    return sent / 1e6;
  }
  double megabytes() const { return static_cast<double>(model.bytes) / 1e6; }

  const Model model;

 private:
  /// A trainer would be on its GPU. Spinning in MPI_Barrier would take a core from its readers.
  static void rest_until_all_are_done() {
    MPI_Request barrier = MPI_REQUEST_NULL;
    MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
    for (int done = 0; MPI_Test(&barrier, &done, MPI_STATUS_IGNORE), done == 0;)
      std::this_thread::sleep_for(1ms);
  }

  repliq::Context context_;
  repliq::Store store_;
  HostBuffer values_{model.bytes};
  HostBuffer received_{model.bytes};
  std::vector<repliq::NamedArray> arrays_ = model.views(values_.data());
  std::uint64_t version_ = 0;
  std::uint32_t generation_ = 0;
  std::mt19937_64 random_{1};
  std::geometric_distribution<std::size_t> gap_{0.01};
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
  Follow work(Model::gpt2(repliq::DType::f32), Sync::lazy);
  const auto change = [&] { work.change_all(); };
  const auto timings = race(3, change, {work.ours("h.5."), work.ours(), work.flat()});
  report("lazy.partial.2hosts", {timings[0], timings[2]});
  report("lazy.full.2hosts", {timings[1], timings[2]});
}

void deltas() {
  for (const Sync mode : {Sync::lazy, Sync::immediate}) {
    Follow work(Model::gpt2(repliq::DType::bf16), mode);
    const std::string group = mode == Sync::lazy ? "delta" : "delta.immediate";
    report(group + ".time.2hosts", race(3, [&] { work.change_few(); }, {work.ours(), work.flat()}));
    work.ours().run();
    work.change_few();
    report({group + ".bytes", work.megabytes_sent(), work.megabytes(), "the model", "MB"});
    report(group + ".dense.2hosts",
           race(3, [&] { work.change_all(); }, {work.ours(), work.flat()}));
  }
}

void small() {
  const Model model = Model::uniform(check_only() ? 100 : 10'000, 256);
  Follow lazy(model, Sync::lazy);
  Follow immediate(model, Sync::immediate);
  Contender pushed = immediate.ours();
  pushed.name = "immediate mode";
  const auto change = [&] {
    lazy.change_all();
    immediate.change_all();
  };
  report("lazy.small.2hosts", race(15, change, {lazy.ours(), pushed}));
}

void relay() {
  Follow work(Model::gpt2(repliq::DType::f32), Sync::lazy);
  report({"relay.egress.4hosts", work.megabytes_sent(), work.megabytes(), "one model", "MB"});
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
                   {"deltas", deltas},
                   {"small", small},
                   {"relay", relay}},
                  MPI_THREAD_MULTIPLE);
}
