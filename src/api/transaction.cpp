#include <utility>

#include <repliq/transaction.hpp>

#include "model/intake.hpp"
#include "replication/store_state.hpp"

namespace repliq {

Transaction::Transaction(std::shared_ptr<detail::StoreState> store)
    : store_(std::move(store)), draft_(store_->new_draft()) {
  store_->group().require_open("a transaction");
  store_->require_writer();
}

Transaction::Transaction(Transaction&&) noexcept = default;
Transaction::~Transaction() = default;

Transaction& Transaction::operator=(Transaction&& other) noexcept {
  draft_ = std::move(other.draft_);  // First, as the old draft needs the old store.
  store_ = std::move(other.store_);
  return *this;
}

void Transaction::set(std::string_view name, const Array& value, Stream stream) {
  detail::Draft& changes = draft();
  detail::Intake intake(changes.packer(), stream);
  const detail::Revision& revision = intake.copy_in(name, value);
  intake.finish();
  changes.set(revision);
}

void Transaction::erase(std::string_view name) { draft().erase(name); }

void Transaction::rename(std::string_view from, std::string_view to) { draft().rename(from, to); }

void Transaction::set_metadata(std::string_view key, std::string_view value) {
  draft().set_metadata(key, value);
}

std::uint64_t Transaction::commit() {
  detail::Draft& changes = draft();
  const std::uint64_t version = store_->commit(changes);
  draft_.reset();
  return version;
}

detail::Draft& Transaction::draft() {
  if (!draft_) detail::reject("this transaction has ended; begin a new one");
  store_->group().require_open("a transaction");
  return *draft_;
}

}  // namespace repliq
