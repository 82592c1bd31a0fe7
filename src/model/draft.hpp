#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "model/compactor.hpp"
#include "model/packer.hpp"
#include "model/version.hpp"

namespace repliq::detail {

/// A version that is not the store's yet, and the names that it dropped on the way.
struct Proposal {
  VersionRef version;
  std::vector<std::string> erased{};
};

/// A list of changes that is tied to no version, so that it can be applied to whichever is newest.
class Draft {
 public:
  Draft(LocalState& local, const Packing& packing) : packer_(local, packing) {}

  Packer& packer() noexcept { return packer_; }
  /// Takes a revision from packer(), or one whose pack outlives apply_to.
  void set(const Revision& revision) { sets_.push_back(&revision); }
  /// Gives such a revision's bytes another name too.
  void set_tied(std::string_view name, const Revision& twin) {
    set(twin.pack->add_revision(name, twin.shape, twin.dtype, twin.offset, twin.bytes));
  }
  /// Counts packs that another draft has written for this version.
  void count_written(std::uint64_t bytes) noexcept { written_elsewhere_ += bytes; }
  void erase(std::string_view name) { edit(Edit::Kind::erase, name); }
  void rename(std::string_view from, std::string_view to) { edit(Edit::Kind::rename, from, to); }
  void set_metadata(std::string_view key, std::string_view value) {
    edit(Edit::Kind::set_metadata, key, value);
  }
  /// Drops every array and all metadata.
  void clear() { edit(Edit::Kind::clear); }
  /// Makes apply_to throw a file error with `message` if the array is there at this point.
  void require_absent(std::string_view name, std::string_view message) {
    edit(Edit::Kind::require_absent, name, message);
  }

  /// `step` must not throw.
  void when_committed(std::function<void()> step) { after_commit_.push_back(std::move(step)); }
  void note_committed() const noexcept {
    for (const auto& step : after_commit_) step();
  }

  /// Throws if an erase or a rename does not fit.
  Proposal apply_to(const Version& base, Compactor& compactor) const;

 private:
  struct Edit {
    enum class Kind { erase, rename, set_metadata, clear, require_absent };

    Kind kind;
    std::size_t sets_before;
    std::string first;
    std::string second;
  };

  void edit(Edit::Kind kind, std::string_view first = {}, std::string_view second = {}) {
    edits_.push_back({kind, sets_.size(), std::string(first), std::string(second)});
  }

  Packer packer_;
  std::vector<const Revision*> sets_;
  std::vector<Edit> edits_;
  std::uint64_t written_elsewhere_ = 0;
  std::vector<std::function<void()>> after_commit_;
};

}  // namespace repliq::detail
