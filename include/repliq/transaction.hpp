#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <repliq/array.hpp>
#include <repliq/export.hpp>
#include <repliq/snapshot.hpp>

namespace repliq {

class WorkingCopy;

namespace detail {
class Draft;
class StoreState;
}  // namespace detail

/// For the commit of a working copy, or of shards.
struct CommitOptions {
  /// Arrays of F16, BF16, F32 and F64 are converted to this, which is one of those, on their own
  /// device and to the nearest value, as by PyTorch. Other arrays go as they are.
  std::optional<DType> dtype{};
  /// Arrays that go as they are too, with those that are tied to them. "head" also stands for
  /// "head.weight".
  std::vector<std::string> keep_dtype{};
  /// Is set in the same version. In a commit of shards, ranks that give a key must agree on it.
  Metadata metadata{};
};

/// Changes that become one version at commit, in the order given. Dropping a transaction discards
/// them. It belongs to one thread at a time, and none of its calls is collective.
class REPLIQ_API Transaction {
 public:
  Transaction(Transaction&&) noexcept;
  Transaction& operator=(Transaction&&) noexcept;
  ~Transaction();

  /// Copies `value` in, with any dtype, shape and strides. Host memory is read before the call
  /// returns. GPU memory is read in the order of `stream`, which must outlive the transaction.
  void set(std::string_view name, const Array& value, Stream stream = {});
  /// The same for each of its arrays. Tied names share one copy. It must not be sharded.
  void set(const WorkingCopy& copy, Stream stream = {}, const CommitOptions& options = {});
  /// Commit fails if there is no such array by then.
  void erase(std::string_view name);
  /// Moves no bytes. Commit fails if by then `from` is missing or `to` is taken.
  void rename(std::string_view from, std::string_view to);
  void set_metadata(std::string_view key, std::string_view value);

  /// Applies every change or none, and returns the new version. This rank's devices see it at
  /// once, and other ranks after Store::sync or, in lazy mode, soon. If it throws, the transaction
  /// is still open. It waits for another thread's collective call on the store, and throws inside
  /// its own's.
  std::uint64_t commit();

 private:
  friend class Store;
  explicit Transaction(std::shared_ptr<detail::StoreState> store);
  detail::Draft& draft();

  std::shared_ptr<detail::StoreState> store_;
  std::unique_ptr<detail::Draft> draft_;
};

}  // namespace repliq
