#pragma once

#include <chrono>

#include <repliq/error.hpp>
#include <repliq/store.hpp>

namespace repliq::detail {

/// Calls `read` on a snapshot of the store's newest version. If that version is evicted under it,
/// `read` must have changed nothing, and gets a newer one.
template <class Read>
auto with_newest(const Store& store, Read read) {
  constexpr int most_tries = 8;
  for (int tries = 1;; ++tries) {
    std::uint64_t version = 0;
    try {
      const Snapshot snapshot = store.snapshot();
      version = snapshot.version();
      return read(snapshot);
    } catch (const Error& error) {
      const bool may_retry = error.code() == ErrorCode::evicted && tries < most_tries;
      if (!may_retry || !store.wait_for(version + 1, std::chrono::seconds(5))) throw;
    }
  }
}

}  // namespace repliq::detail
