#include <optional>
#include <string>

#include <repliq/checkpoint.hpp>

#include "io/checkpoint_writer.hpp"
#include "store/access.hpp"
#include "store/lazy/residency.hpp"
#include "store/store_state.hpp"

namespace repliq {

using namespace detail;

void save(const Snapshot& snapshot, const std::filesystem::path& path, const SaveOptions& options) {
  Job& job = Access::runtime(snapshot).job;
  const TraceScope traced(job.trace(), Trace::Kind::local, "save");
  snapshot.prefetch().wait();
  SaveOptions own_options = options;
  own_options.progress = [&](std::size_t done, std::size_t total) {
    job.stop_if_interrupted("the save");
    if (options.progress) options.progress(done, total);
  };
  StagedCheckpoint(snapshot, path, own_options).publish();
}

void save_all(Store& store, const std::filesystem::path& path, const SaveOptions& options) {
  StoreState& state = Access::state(store);
  constexpr std::string_view placeholder = "{rank}";
  std::string own_path = path;
  bool saves = state.runtime()->job.channel().local_rank() == 0;
  for (std::size_t at = 0; (at = own_path.find(placeholder, at)) != std::string::npos;) {
    own_path.replace(at, placeholder.size(), std::to_string(state.runtime()->rank()));
    saves = true;
  }

  std::optional<Snapshot> snapshot;
  const auto pin = [&](Call& call) {
    snapshot = Access::snapshot(state.runtime(), state.sync(call).version);
  };
  state.run("save_all", pin, [&](Call& call) {
    const Call::Subject subject(call, [&] { return "checkpoint " + quote(path.native()); });
    SaveOptions own_options = options;
    own_options.progress = [&](std::size_t done, std::size_t total) {
      call.keep_alive();
      if (options.progress) options.progress(done, total);
    };

    std::optional<StagedCheckpoint> staged;
    if (saves) {
      call.attempt([&] {
        Runtime& runtime = *state.runtime();
        const VersionRef& version = Access::version(*snapshot);
        const std::size_t replica = runtime.replica_of(runtime.current_device());
        wait_for_order(
            runtime,
            order_replicas(runtime, version, version->arrays.set_after(0), {replica}, false), call);
        staged.emplace(*snapshot, own_path, own_options);
      });
    }
    call.agree();
    if (saves) call.attempt([&] { staged->publish(); });
    call.agree();
  });
}

}  // namespace repliq
