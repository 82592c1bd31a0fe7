#include <cstring>
#include <optional>

#include <fmt/core.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {
namespace {

/// A model that rank 0 changes before each round, and the ways to get it to the other ranks.
class Broadcast {
 public:
  explicit Broadcast(Model model) : model_(std::move(model)) {}

  void change() {
    ++generation_;
    if (rank() == 0) fill({buffer_.data(), model_.bytes}, 0, generation_);
  }

  Contender ours() {
    return {"repliq",
            [this] {
              store_.broadcast(arrays_, 0);
              read_replicas();
            },
            [this] { check_replicas(); }};
  }
  /// What a trainer does that commits first, and syncs when it suits it.
  Contender ours_in_two_steps() {
    return {"repliq",
            [this] {
              if (rank() == 0) {
                repliq::Transaction change = store_.begin();
                for (const auto& [name, value] : arrays_) change.set(name, value);
                change.commit();
              }
              store_.sync();
              read_replicas();
            },
            [this] { check_replicas(); }};
  }
  Contender one_by_one() {
    return plain_mpi("one MPI_Bcast per array", [this] {
      for (const Model::Part& part : model_.parts) send(part.offset, part.bytes);
    });
  }
  Contender flat() {
    return plain_mpi("one flat MPI_Bcast", [this] { send(0, model_.bytes); });
  }
  /// What an expert would do on one host. It has one version, which readers see half written.
  Contender shared_window() {
    void* start = nullptr;
    const std::shared_ptr<MPI_Win> owner(new MPI_Win, [](MPI_Win* ending) {
      MPI_Win_free(ending);
      delete ending;
    });
    auto bytes = static_cast<MPI_Aint>(rank() == 0 ? model_.bytes : 0);
    int unit = 1;
    MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, MPI_COMM_WORLD, static_cast<void*>(&start),
                            owner.get());
    MPI_Win_shared_query(*owner, 0, &bytes, &unit, static_cast<void*>(&start));
    auto* const window = static_cast<std::byte*>(start);
    return {"a copy into a shared MPI window",
            [this, window, owner] {
              if (rank() == 0) std::memcpy(window, buffer_.data(), model_.bytes);
              MPI_Barrier(MPI_COMM_WORLD);
              for (const Model::Part& part : model_.parts) touch(window + part.offset, part.bytes);
            },
            [this, window] {
              check({window, model_.bytes}, 0, generation_);
            }};
  }

  std::vector<Timing> race(int rounds, const std::vector<Contender>& contenders) {
    return bench::race(
        rounds, [this] { change(); }, contenders);
  }

 private:
  void read_replicas() const {
    const repliq::Snapshot newest = store_.snapshot();
    for (const Model::Part& part : model_.parts) touch(newest.get(part.name).data(), part.bytes);
  }
  void check_replicas() const {
    for (const Model::Part& part : model_.parts) {
      check(std::as_bytes(store_.get(part.name).values<float>()), part.offset, generation_);
    }
  }
  void send(std::size_t offset, std::size_t bytes) const {
    MPI_Bcast(buffer_.data() + offset, static_cast<int>(bytes), MPI_BYTE, 0, MPI_COMM_WORLD);
  }
  Contender plain_mpi(const std::string& name, const std::function<void()>& send_all) {
    return {name,
            [this, send_all] {
              send_all();
              for (const Model::Part& part : model_.parts)
                touch(buffer_.data() + part.offset, part.bytes);
            },
            [this] {
              check({buffer_.data(), model_.bytes}, 0, generation_);
            }};
  }

  Model model_;
  HostBuffer buffer_{model_.bytes};
  std::vector<repliq::NamedArray> arrays_ =
      rank() == 0 ? model_.views(buffer_.data()) : std::vector<repliq::NamedArray>();
  std::uint32_t generation_ = 0;
  repliq::Context context_{{.devices = "host"}};
  repliq::Store store_{context_, "weights"};
};

void gpt2() {
  Broadcast work(Model::gpt2());
  const auto timings =
      work.race(9, {work.ours(), work.one_by_one(), work.flat(), work.ours_in_two_steps()});
  report(fmt::format("broadcast.gpt2.{}ranks", ranks()), {timings[0], timings[1], timings[2]});
  report(fmt::format("commit_sync.gpt2.{}ranks", ranks()), {timings[3], timings[1], timings[2]});
}

void window() {
  Broadcast work(Model::gpt2());
  report(fmt::format("broadcast.window.{}ranks", ranks()),
         work.race(15, {work.ours(), work.shared_window()}));
}

void small() {
  Broadcast work(Model::uniform(10'000, 256));
  report(fmt::format("broadcast.small.{}ranks", ranks()),
         work.race(101, {work.ours(), work.one_by_one()}));
}

void across_hosts() {
  const Model model = Model::gpt2();
  Broadcast work(model);
  report("broadcast.gpt2.2hosts", work.race(3, {work.ours(), work.one_by_one(), work.flat()}));

  const double before = link_bytes_sent();
  work.ours().run();
  report({"broadcast.link.2hosts", (link_bytes_sent() - before) / 1e6,
          static_cast<double>(model.bytes) / 1e6, "the payload", "MB"});
}

void memory() {
  const Model model = Model::gpt2();
  const double megabytes = static_cast<double>(model.bytes) / 1e6;
  double after_one = 0;
  double copies_after_many = 0;
  {
    repliq::Context context({.devices = "host"});
    repliq::Store store(context, "weights");
    const double idle = job_megabytes();
    for (std::uint32_t generation = 1; generation <= 8; ++generation) {
      std::optional<HostBuffer> source;
      if (rank() == 0) fill({source.emplace(model.bytes).data(), model.bytes}, 0, generation);
      store.broadcast(source ? model.views(source->data()) : std::vector<repliq::NamedArray>(), 0);
      source.reset();
      for (const Model::Part& part : model.parts) {
        check(std::as_bytes(store.get(part.name).values<float>()), part.offset, generation);
      }
      if (generation == 1) after_one = job_megabytes();
    }
    copies_after_many = (job_megabytes() - idle) / megabytes;
  }
  const HostBuffer copy(model.bytes);
  MPI_Bcast(copy.data(), static_cast<int>(model.bytes), MPI_BYTE, 0, MPI_COMM_WORLD);
  report({fmt::format("broadcast.memory.{}ranks", ranks()), after_one, job_megabytes(),
          "a copy per rank", "MB",
          fmt::format("{:.2f} copies after 8 updates", copies_after_many)});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  using namespace bench;
  return run_case(argc, argv,
                  {{"gpt2", gpt2},
                   {"window", window},
                   {"small", small},
                   {"hosts", across_hosts},
                   {"memory", memory}});
}
