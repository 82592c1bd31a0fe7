// Usage: soak SECONDS
//
// Mixes commits, reads and averages, and checks every value. Each rank prints a line of JSON with
// its memory and descriptors, twenty times in all.

#include <chrono>
#include <deque>
#include <fstream>
#include <iostream>
#include <random>

#include <fmt/core.h>
#include <malloc.h>
#include <unistd.h>

#include <repliq/repliq.hpp>

namespace {

using namespace repliq;

void require(bool holds, const char* claim) {
  if (!holds) throw std::logic_error(std::string("it is not so that ") + claim);
}

class Soak {
 public:
  void step(int number) {
    for (Store& store : stores_) {
      if (context_.rank() == store.writer()) commit(store, number);
      if (random_() % 3 != 0) read(store.snapshot());
    }
    stores_[0].sync();
    if (random_() % 16 == 0) held_.push_back(stores_[1].snapshot());
    if (held_.size() > 2) {
      read(held_.front());
      held_.pop_front();
    }
    reduce(number);
    if (number % 50 != 0) return;
    for (Store& store : stores_) {
      require(store.verify().mismatches.empty(), "replicas agree");
      store.hand_over(number / 50 % context_.ranks());
    }
  }

  void report(int sample, int steps) const {
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    const struct mallinfo2 heap = mallinfo2();
    const auto descriptors =
        std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    std::cout << fmt::format(R"({{"rank":{},"sample":{},"steps":{},"resident":{},"heap":{},)"
                             R"("replicas":{},"descriptors":{}}})"
                             "\n",
                             context_.rank(), sample, steps, pages * sysconf(_SC_PAGESIZE),
                             heap.uordblks + heap.hblkhd,
                             context_.memory().host_replica_stats().live_bytes, descriptors)
              << std::flush;
  }

 private:
  /// Both arrays of a pair get one value, at sizes that change. One name is new each time.
  void commit(Store& store, int number) {
    Transaction change = store.begin();
    const std::string pair = std::to_string(random_() % 8);
    for (const char* half : {"a", "b"}) {
      const std::vector<int> values(1 + random_() % (random_() % 2 == 0 ? 100 : 50'000), number);
      change.set(half + pair, Array::borrow(values));
    }
    const std::array passing{number};
    change.set("step" + std::to_string(number), Array::borrow(passing));
    if (number > 1) change.erase("step" + std::to_string(number - 1));
    change.commit();
  }

  void read(const Snapshot& snapshot) {
    const std::string pair = std::to_string(random_() % 8);
    if (!snapshot.contains("a" + pair)) return;
    const Array a = snapshot.get("a" + pair);
    const Array b = snapshot.get("b" + pair);
    require(a.values<int>().front() == b.values<int>().back(), "a version is whole");
  }

  void reduce(int number) {
    context_.memory().fill(gradients_["g"], context_.rank() == 0 ? context_.ranks() : 0);
    number % 2 == 0 ? average(gradients_) : start_average({{gradients_}}).wait();
    require(std::abs(gradients_["g"].values<float>().back() - 1) < 1e-6, "a mean is right");
  }

  Context context_{{.devices = "host"}};
  std::array<Store, 2> stores_{Store(context_, "immediate"),
                               Store(context_, "lazy", {.mode = Sync::lazy})};
  WorkingCopy gradients_{context_, context_.device(0), {{"g", DType::f32, {100'000}}}};
  std::deque<Snapshot> held_;
  std::mt19937 random_{static_cast<unsigned>(context_.rank())};
};

}  // namespace

int main(int argc, char** argv) try {
  using Clock = std::chrono::steady_clock;
  constexpr int samples = 20;
  const std::chrono::duration<double> period(std::stod(argc > 1 ? argv[1] : "600") / samples);
  Soak soak;
  // Each rank's caches fill during its first turn as the writer, however long that takes to come.
  int steps = 0;
  while (steps < 200) soak.step(++steps);
  for (int sample = 0; sample < samples; ++sample) {
    const auto end = Clock::now() + period;
    for (int over = 0; over == 0;) {
      soak.step(++steps);
      over = Clock::now() > end ? 1 : 0;
      MPI_Bcast(&over, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    soak.report(sample, steps);
  }
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
