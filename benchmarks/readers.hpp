#pragma once

#include <chrono>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#include "harness.hpp"
#include "model.hpp"

// Ways to get a model's newest values from rank 0 to the other ranks. Every rank has those values
// beforehand, so that it knows what to expect.
namespace bench {

/// A trainer would be on its GPU. Spinning in MPI_Barrier would take a core from its readers.
inline void rest_until_all_are_done() {
  MPI_Request barrier = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &barrier);
  for (int done = 0; MPI_Test(&barrier, &done, MPI_STATUS_IGNORE), done == 0;)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

class Readers {
 public:
  Readers(const Model& model, repliq::Sync mode, repliq::Deltas deltas = repliq::Deltas::automatic)
      : model_(model),
        context_({.devices = "host", .deltas = deltas}),
        store_(context_, "weights", {.mode = mode}) {}

  /// From before the commit until each reader has read the arrays whose names start with `prefix`.
  Contender of(const HostBuffer& values, const std::string& prefix = "") {
    std::vector<std::string> names;
    for (const Model::Part& part : model_.parts) {
      if (part.name.starts_with(prefix)) names.push_back(part.name);
    }
    const auto run = [this, names, arrays = model_.views(values.data())] {
      ++version_;
      if (rank() == 0) {
        repliq::Transaction change = store_.begin();
        for (const auto& [name, value] : arrays) change.set(name, value);
        change.commit();
      }
      if (store_.mode() == repliq::Sync::immediate) store_.sync();
      require(store_.wait_for(version_, std::chrono::seconds(60)), "the new version");
      const repliq::Snapshot snapshot = store_.snapshot();
      snapshot.prefetch(names).wait();
      for (const std::string& name : names)
        touch(snapshot.get(name).data(), snapshot.get(name).bytes());
      rest_until_all_are_done();
    };
    const auto check = [this, prefix, expected = values.data()] {
      for (const Model::Part& part : model_.parts) {
        if (!part.name.starts_with(prefix)) continue;
        require(std::memcmp(store_.get(part.name).data(), expected + part.offset, part.bytes) == 0,
                "the writer's bytes");
      }
      MPI_Barrier(MPI_COMM_WORLD);
    };
    return {"repliq", run, check};
  }

  /// Collective. Leaves no array, and so no base.
  void forget() {
    ++version_;
    if (rank() == 0) {
      repliq::Transaction change = store_.begin();
      for (const repliq::ArrayInfo& array : store_.list()) change.erase(array.name);
      change.commit();
    }
    store_.sync();
  }

 private:
  const Model& model_;
  repliq::Context context_;
  repliq::Store store_;
  std::uint64_t version_ = 0;
};

inline Contender flat_broadcast(const HostBuffer& values, const HostBuffer& room,
                                std::size_t bytes) {
  std::byte* buffer = rank() == 0 ? values.data() : room.data();
  const auto run = [=] {
    MPI_Bcast(buffer, static_cast<int>(bytes), MPI_BYTE, 0, MPI_COMM_WORLD);
    touch(buffer, bytes);
  };
  return {"one flat MPI_Bcast", run, [=, expected = values.data()] {
            require(std::memcmp(buffer, expected, bytes) == 0, "the root's bytes");
          }};
}

/// What this host's link sends during one run.
inline double megabytes_sent(const Contender& contender) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double before = link_bytes_sent();
  contender.run();
  const double sent = link_bytes_sent() - before;
  contender.check();
  return sent / 1e6;
}

}  // namespace bench
