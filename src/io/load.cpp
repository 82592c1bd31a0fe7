#include <set>
#include <unordered_map>

#include <repliq/checkpoint.hpp>

#include "api/access.hpp"
#include "api/context_state.hpp"
#include "io/checkpoint_reader.hpp"
#include "io/shared_files.hpp"
#include "replication/store_state.hpp"

namespace repliq::detail {

/// One rank's hold on one version of a checkpoint, whose files stay open while it lives.
class Loader {
 public:
  Loader(Path path, LoadOptions options) : path_(std::move(path)), options_(std::move(options)) {}

  std::string action() const { return fmt::format("load from rank {}", options_.root); }
  std::string subject() const { return "checkpoint " + quote(path_.native()); }
  bool was_replaced() const { return opened_.was_replaced(); }

  // These four are for the root.

  void open(const Log& log) {
    opened_ = open_checkpoint(path_);
    for (const std::string& warning : opened_.warnings) log.warn(warning);
    for (const OpenCheckpoint::Shard& shard : opened_.shards) {
      for (const Header::Entry& entry : shard.entries) places_.push_back({&shard.file, &entry});
    }
  }

  Message describe() {
    MessageWriter writer;
    for (const auto& [file, entry] : places_) {
      const ArrayInfo& info = entry->info;
      writer.put_text(info.name)
          .put(info.dtype)
          .put_list(std::vector(info.shape.begin(), info.shape.end()));
      positions_.emplace(info.name, positions_.size());
    }
    return writer.take();
  }

  void write_all(Draft& draft, Sync mode) const {
    begin(draft);
    for (const std::string& name : opened_.absent) {
      draft.require_absent(name,
                           fmt::format("{}: its index names array {}, but no shard has it, so the "
                                       "store's old value would pass for loaded; erase that first",
                                       quote(path_.native()), quote(name)));
    }
    for (const Place& place : places_) write(draft, place, mode);
  }

  /// After describe.
  void write_some(Draft& draft, Sync mode, const std::vector<std::string>& names) const {
    begin(draft);
    std::set<std::size_t> chosen;
    for (const std::string& name : names) {
      const auto found = positions_.find(name);
      if (found == positions_.end())
        fail(ErrorCode::not_found, "there is no array {} in {}", quote(name), subject());
      chosen.insert(found->second);
    }
    for (const std::size_t position : chosen) write(draft, places_[position], mode);
  }

  /// Collective.
  SyncReport publish(StoreState& store, const std::function<void(Draft&)>& write) {
    SyncReport report;
    store.run(action(), [&](Call& call) {
      const Call::Subject named(call, [&] { return subject(); });
      report = store.publish(call, {.root = options_.root,
                                    .write = write,
                                    .progress = options_.progress,
                                    .find_readers = [&](Call&) { return readers(call); }});
    });
    return report;
  }

 private:
  struct Place {
    const InputFile* file;
    const Header::Entry* entry;
  };

  void begin(Draft& draft) const {
    if (options_.replace) draft.clear();
    for (const auto& [key, value] : opened_.metadata) draft.set_metadata(key, value);
  }

  void write(Draft& draft, const Place& place, Sync mode) const {
    const LocalState& local = draft.packer().local();
    // Each reader of an immediate store uploads its stripes to its first device.
    const std::size_t device = mode == Sync::lazy ? local.replica_of(local.current_device()) : 0;
    const int home = options_.on_devices ? static_cast<int>(device) : Pack::host_home;
    const auto& [info, offset] = *place.entry;
    draft.set(
        draft.packer().reserve(info.name, info.dtype, info.shape, {home, place.file, offset}));
  }

  /// Collective the first time.
  const Readers& readers(Call& call) {
    if (readers_) return *readers_;
    std::vector<const InputFile*> files;
    for (const OpenCheckpoint::Shard& shard : opened_.shards) {
      if (options_.striped) files.push_back(&shard.file);
    }
    shared_.clear();
    return readers_.emplace(find_ranks_that_share(call, files, options_.root, shared_));
  }

  Path path_;
  LoadOptions options_;
  OpenCheckpoint opened_;
  std::vector<Place> places_;
  std::unordered_map<std::string_view, std::size_t> positions_;
  /// On another rank that sees the same files.
  std::deque<InputFile> shared_;
  std::optional<Readers> readers_;
};

}  // namespace repliq::detail

namespace repliq {

using namespace detail;

SyncReport load(Store& store, const std::filesystem::path& checkpoint, const LoadOptions& options) {
  StoreState& state = Access::state(store);
  for (;;) {
    Loader loader(checkpoint, options);
    try {
      return loader.publish(state, [&](Draft& draft) {
        loader.open(state.local().log());
        loader.write_all(draft, store.mode());
      });
    } catch (const AgreedError& error) {
      if (error.code() != ErrorCode::file) throw;
      // If a save took the files away in mid-load, the load starts over with that save's version.
      bool replaced = false;
      state.run(loader.action(),
                [&](Call& call) { replaced = call.agree(loader.was_replaced() ? 1 : 0) != 0; });
      if (!replaced) throw;
    }
  }
}

Checkpoint::Checkpoint(const Context& context, const std::filesystem::path& path,
                       const LoadOptions& options)
    : context_(Access::state(context)), loader_(std::make_shared<Loader>(path, options)) {
  const std::string description =
      fmt::format("the opening of a checkpoint by rank {}", options.root);
  context_->group->run(description, [&](Call& call) {
    const Call::Subject subject(call, [&] { return loader_->subject(); });
    Message described;
    call.attempt([&] {
      call.require_rank(options.root, "root");
      if (call.rank() != options.root) return;
      loader_->open(context_->local->log());
      described = loader_->describe();
    });
    call.agree();
    described = call.broadcast(std::move(described), options.root);
    for (MessageReader reader(described); !reader.done();) {
      ArrayInfo& info =
          arrays_.emplace_back(ArrayInfo{std::string(reader.get_text()), reader.get<DType>(),
                                         Shape(reader.get_list<std::int64_t>())});
      info.bytes = byte_size(info.dtype, info.shape);
    }
  });
}

SyncReport Checkpoint::load(Store& store, const std::vector<std::string>& names) const {
  StoreState& state = Access::state(store);
  if (&state.group() != context_->group.get()) reject("the checkpoint belongs to another context");
  return loader_->publish(state,
                          [&](Draft& draft) { loader_->write_some(draft, store.mode(), names); });
}

}  // namespace repliq
