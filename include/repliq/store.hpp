#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/box.hpp>
#include <repliq/context.hpp>
#include <repliq/export.hpp>
#include <repliq/report.hpp>
#include <repliq/serving.hpp>
#include <repliq/snapshot.hpp>
#include <repliq/transaction.hpp>

namespace repliq {

class DeviceLocalArray;
class WorkingCopy;

enum class Sync : std::uint8_t {
  /// Other ranks see a commit after a collective call, which puts it on every device.
  immediate,
  /// Other ranks soon hear of a commit, and each fetches an array when it first reads it.
  lazy,
};

struct StoreOptions {
  Sync mode = Sync::immediate;
  /// The rank that may commit, until a collective call hands the role over.
  int writer = 0;
  /// In lazy mode, the most that snapshots of old versions may pin. Past it, a commit waits
  /// 200 ms for pins to go, and then fails.
  std::size_t pin_limit = unlimited;
};

struct NamedArray {
  std::string name;
  Array value;
};

/// Named arrays with one history of versions, replicated on every device of the job.
///
/// Copies are handles to the same store. Reads are not collective, never see half a commit, and may
/// come from any thread. Destroying a store is not collective.
class REPLIQ_API Store {
 public:
  /// Collective. The store starts empty, at version 0.
  Store(Context& context, std::string_view name, const StoreOptions& options = {});

  const std::string& name() const noexcept;
  Sync mode() const noexcept;
  /// For a follower, -1.
  int writer() const noexcept;

  /// The newest version that this rank has. The four calls below are short for calls on it.
  Snapshot snapshot() const;
  std::uint64_t version() const;
  std::size_t size() const { return snapshot().size(); }
  bool contains(std::string_view name) const { return snapshot().contains(name); }
  std::vector<ArrayInfo> list() const { return snapshot().list(); }
  /// Says whether this rank has that version, or a later one, within `timeout`. Throws a
  /// FatalError if none can come any more.
  bool wait_for(std::uint64_t version, std::chrono::milliseconds timeout) const;
  /// Throws that error without waiting, on a lazy store's reader.
  void require_live_writer() const;

  /// The replica on the thread's current device, or on `device`, fetched first if need be. Its
  /// bytes are there on return, and only repair changes them. Keep the array until GPU work on it
  /// is done, or is queued on the default stream. To keep a whole version through a failed fetch,
  /// hold a snapshot. An array that was committed in shards is put together anew for each call.
  Array get(std::string_view name) const;
  Array get(std::string_view name, Device device) const;
  /// The replica for work queued on `stream` from now on. It blocks only for a fetch. The array may
  /// be dropped as soon as that work is queued. The stream must outlive it.
  Array get(std::string_view name, Device device, Stream stream) const;
  /// A handle to one name, which need not exist yet.
  DeviceLocalArray array(std::string_view name) const;
  /// A new working copy of every array of the newest version, sorted by name, with no ties.
  WorkingCopy checkout(Device device) const;

  /// Throws unless this rank is the writer.
  Transaction begin();
  /// Transactions of one change each. They return the new version.
  std::uint64_t set(std::string_view name, const Array& value, Stream stream = {});
  std::uint64_t erase(std::string_view name);
  std::uint64_t rename(std::string_view from, std::string_view to);

  /// Collective. On return, every rank has the writer's newest version: in immediate mode on
  /// every device, and in lazy mode with no payload moved.
  SyncReport sync();
  /// Collective. The same, and then those arrays are on every device. Only stale ones move.
  SyncReport sync(const std::vector<std::string>& names);
  /// Collective. Makes `root` the writer, commits its `arrays` as one version and syncs, copying
  /// and sending at the same time. Other ranks may pass nothing; arrays that they do pass are not
  /// read, but must match in dtype and shape. After an AgreedError, no rank has any of the arrays.
  SyncReport broadcast(const std::vector<NamedArray>& arrays, int root, Stream stream = {});
  /// Collective, on a lazy store. Makes one version from the shards of all ranks, or else none, and
  /// returns it. Each rank keeps its own, in host memory, and readers fetch from there. The shards
  /// of a name must cover its array, and agree where they overlap. A rank may have none.
  std::uint64_t commit_shards(const std::vector<Shard>& shards, Stream stream = {},
                              const CommitOptions& options = {});
  /// Collective. Syncs, then makes `rank` the writer.
  void hand_over(int rank);
  /// Collective. Syncs, then hashes every resident replica where it lies and compares them.
  VerifyReport verify();
  /// Collective. The same, and rewrites in place those that differ, from a copy that does not.
  VerifyReport repair();
  /// As Context::refuse, for a call on this store, such as "sync" or "broadcast from rank 0".
  void refuse(std::string_view call, std::string_view cause);

  /// Lets processes outside the job follow a lazy store. It listens at HOST:PORT, where the port
  /// may be 0, and returns the address to give them. It throws without a token. Not collective: one
  /// rank serves, whichever is the writer, until the store is dropped or the context closes.
  std::string serve(std::string_view address, const ServeOptions& options = {});
  void stop_serving() noexcept;
  /// Throws unless this rank serves the store.
  ServerStatus status() const;

 private:
  friend class DeviceLocalArray;
  friend struct detail::Access;
  Store(std::shared_ptr<detail::ContextState> context, std::shared_ptr<detail::StoreState> state);
  Array read(std::string_view name, const Device& device, const Stream* stream) const;
  VerifyReport compare(bool repair);

  std::shared_ptr<detail::ContextState> context_;
  std::shared_ptr<detail::StoreState> state_;
};

}  // namespace repliq
