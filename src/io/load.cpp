#include <repliq/checkpoint.hpp>

#include "io/checkpoint_reader.hpp"
#include "store/access.hpp"
#include "store/store_state.hpp"

namespace repliq {

using namespace detail;

SyncReport load(Store& store, const std::filesystem::path& checkpoint, const LoadOptions& options) {
  StoreState& state = Access::state(store);
  OpenCheckpoint opened;  // Stays open while the arrays are read and sent.
  const auto write = [&](Draft& draft) {
    opened = open_checkpoint(checkpoint);
    for (const std::string& warning : opened.warnings) state.runtime()->job.log().warn(warning);
    if (options.replace) draft.clear();
    for (const auto& [key, value] : opened.metadata) draft.set_metadata(key, value);
    for (const OpenCheckpoint::Shard& shard : opened.shards) {
      for (const auto& [info, offset] : shard.entries) {
        draft.set(draft.packer().reserve(info.name, info.dtype, info.shape, shard.file, offset));
      }
    }
  };

  SyncReport report;
  state.run(fmt::format("load from rank {}", options.root), [&](Call& call) {
    const Call::Subject subject(call, [&] { return "checkpoint " + quote(checkpoint.native()); });
    report =
        state.publish(call, {.root = options.root, .write = write, .progress = options.progress});
  });
  return report;
}

}  // namespace repliq
