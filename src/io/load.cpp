#include <repliq/checkpoint.hpp>

#include "api/access.hpp"
#include "io/checkpoint_reader.hpp"
#include "replication/store_state.hpp"

namespace repliq {

using namespace detail;

SyncReport load(Store& store, const std::filesystem::path& checkpoint, const LoadOptions& options) {
  StoreState& state = Access::state(store);
  OpenCheckpoint opened;  // Stays open while the arrays are read and sent.
  const auto write = [&](Draft& draft) {
    opened = open_checkpoint(checkpoint);
    for (const std::string& warning : opened.warnings) state.local().log().warn(warning);
    if (options.replace) draft.clear();
    for (const std::string& name : opened.absent) {
      draft.require_absent(name,
                           fmt::format("{}: its index names array {}, but no shard has it, so the "
                                       "store's old value would pass for loaded; erase that first",
                                       quote(checkpoint.native()), quote(name)));
    }
    for (const auto& [key, value] : opened.metadata) draft.set_metadata(key, value);
    for (const OpenCheckpoint::Shard& shard : opened.shards) {
      for (const auto& [info, offset] : shard.entries) {
        draft.set(draft.packer().reserve(info.name, info.dtype, info.shape, shard.file, offset));
      }
    }
  };

  const std::string action = fmt::format("load from rank {}", options.root);
  for (;;) {
    try {
      SyncReport report;
      state.run(action, [&](Call& call) {
        const Call::Subject subject(call,
                                    [&] { return "checkpoint " + quote(checkpoint.native()); });
        report = state.publish(
            call, {.root = options.root, .write = write, .progress = options.progress});
      });
      return report;
    } catch (const AgreedError& error) {
      if (error.code() != ErrorCode::file) throw;
      // If a save took the files away in mid-load, the load starts over with that save's version.
      bool replaced = false;
      state.run(action,
                [&](Call& call) { replaced = call.agree(opened.was_replaced() ? 1 : 0) != 0; });
      if (!replaced) throw;
      opened = {};
    }
  }
}

}  // namespace repliq
