#include "model/draft.hpp"

#include <optional>

namespace repliq::detail {

Proposal Draft::apply_to(const Version& base, Compactor& compactor) const {
  const std::shared_ptr<Version> next = base.successor(base.number() + 1);
  Proposal proposal{next};
  Catalog& arrays = next->arrays;
  std::optional<Metadata> metadata;
  next->id = packer_.local().next_id();
  next->writer_version = next->number();
  next->bytes_written += written_elsewhere_;
  for (const auto& pack : packer_.packs()) next->bytes_written += pack->bytes;

  std::size_t applied = 0;
  Keeper keeper;
  const auto apply_sets = [&](std::size_t until) {
    for (; applied < until; ++applied) {
      const Revision& revision = *sets_[applied];
      if (keeper.get() != revision.pack) keeper = revision.pack->shared_from_this();
      arrays.set(revision, keeper);
    }
  };
  const auto existing = [&](std::string_view verb, const std::string& name) {
    const Revision* revision = arrays.find(name);
    if (revision == nullptr) {
      fail(ErrorCode::not_found, "cannot {} {}: there is no such array", verb, quote(name));
    }
    return revision;
  };
  const auto drop = [&](std::string_view name) {
    arrays.erase(proposal.erased.emplace_back(name));
  };

  for (const Edit& edit : edits_) {
    apply_sets(edit.sets_before);
    switch (edit.kind) {
      case Edit::Kind::erase:
        drop(existing("erase", edit.first)->name);
        break;
      case Edit::Kind::rename: {
        Revision renamed = *existing("rename", edit.first);
        if (edit.second == edit.first) break;
        if (arrays.find(edit.second) != nullptr) {
          reject("cannot rename {} to {}: that name is taken", quote(edit.first),
                 quote(edit.second));
        }
        renamed.name = edit.second;
        const auto [alias, alias_keeper] = renamed.pack->alias(renamed);
        arrays.set(alias, alias_keeper);
        drop(edit.first);
        break;
      }
      case Edit::Kind::set_metadata:
        if (!metadata) metadata = *base.metadata;
        (*metadata)[edit.first] = edit.second;
        break;
      case Edit::Kind::clear:
        for (const Revision* revision : arrays.set_after(0)) drop(revision->name);
        metadata.emplace();
        break;
      case Edit::Kind::require_absent:
        if (arrays.find(edit.first) != nullptr) throw Error(ErrorCode::file, edit.second);
        break;
    }
  }
  apply_sets(sets_.size());

  if (metadata) {
    next->metadata = std::make_shared<Metadata>(std::move(*metadata));
    next->metadata_version = next->number();
  }
  compactor.tidy(*next, packer_);
  return proposal;
}

}  // namespace repliq::detail
