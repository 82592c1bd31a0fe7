#include <cerrno>
#include <optional>
#include <string>

#include <fcntl.h>

#include <repliq/checkpoint.hpp>

#include "api/access.hpp"
#include "api/newest.hpp"
#include "core/random.hpp"
#include "io/checkpoint_writer.hpp"
#include "replication/residency.hpp"
#include "replication/store_state.hpp"

namespace repliq {

using namespace detail;

namespace {

/// A file that marks which of the nodes that share a folder writes a checkpoint there.
class Claim {
 public:
  /// All nodes give the same `serial`.
  Claim(const Path& destination, std::uint64_t serial)
      : path_(temporary_beside(destination,
                               serial ^ std::hash<std::string>()(destination.filename()))) {
    made_ =
        Descriptor(open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)).get() >= 0;
    if (!made_ && errno != EEXIST)
      fail_file(destination, "cannot write it: {}", system_error_text());
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim() {
    if (made_) unlink(path_.c_str());
  }

  bool is_ours() const noexcept { return made_; }

 private:
  Path path_;
  bool made_;
};

}  // namespace

void save(const Snapshot& snapshot, const std::filesystem::path& path, const SaveOptions& options) {
  Group& group = *Access::replicator(snapshot)->group;
  const TraceScope traced(group.trace(), Trace::Kind::local, "save");
  const Replicator& replicator = *Access::replicator(snapshot);
  if (!replicator.local->backend().is_host()) group.refuse_if_forked("a save on a rank with GPUs");
  wait_for_order(replicator, order_absent(replicator, Access::version(snapshot)));
  SaveOptions own_options = options;
  own_options.progress = [&](std::size_t done, std::size_t total) {
    group.stop_if_interrupted("the save");
    if (options.progress) options.progress(done, total);
  };
  StagedCheckpoint(snapshot, prepare_destination(path), own_options).publish([&] {
    group.stop_if_interrupted("the save");
  });
}

void save(const Store& store, const std::filesystem::path& path, const SaveOptions& options) {
  with_newest(store, [&](const Snapshot& snapshot) { save(snapshot, path, options); });
}

void save_all(Store& store, const std::filesystem::path& path, const SaveOptions& options) {
  StoreState& state = Access::state(store);
  constexpr std::string_view placeholder = "{rank}";
  std::string own_path = path;
  bool saves = state.group().peers().local_rank() == 0;
  for (std::size_t at = 0; (at = own_path.find(placeholder, at)) != std::string::npos;) {
    own_path.replace(at, placeholder.size(), std::to_string(state.group().rank()));
    saves = true;
  }

  std::optional<Snapshot> snapshot;
  const auto pin = [&](Call& call) {
    snapshot = Access::snapshot(state.replicator(), state.sync(call).version);
  };
  state.run("save_all", pin, [&](Call& call) {
    const Call::Subject subject(call, [&] { return "checkpoint " + quote(path.native()); });
    SaveOptions own_options = options;
    own_options.progress = [&](std::size_t done, std::size_t total) {
      call.keep_alive();
      if (options.progress) options.progress(done, total);
    };

    const std::uint64_t serial = call.agree(unique_number());
    std::optional<Claim> claim;
    std::optional<StagedCheckpoint> staged;
    if (saves) {
      call.attempt([&] {
        const Path destination = prepare_destination(own_path);
        if (!claim.emplace(destination, serial).is_ours()) return;
        const Replicator& replicator = *state.replicator();
        wait_for_order(replicator, order_absent(replicator, Access::version(*snapshot)), call);
        staged.emplace(*snapshot, destination, own_options);
      });
    }
    call.agree();
    claim.reset();
    if (staged) call.attempt([&] { staged->publish([&] { call.keep_alive(); }); });
    call.agree();
  });
}

}  // namespace repliq
