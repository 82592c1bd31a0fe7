#include <repliq/interop.hpp>

#include "core/array_access.hpp"
#include "memory/lingering.hpp"
#include "memory/storage.hpp"

namespace repliq::detail {
namespace {

using Ownership = std::shared_ptr<const void>;

Lingering& lingering() {
  static auto* const list = new Lingering;  // No owner may go after its library has.
  return *list;
}

class ForeignStorage final : public Storage {
 public:
  explicit ForeignStorage(Ownership owner) : owner_(std::move(owner)) {}
  ~ForeignStorage() override { lingering().add(std::move(owner_), holds_.take()); }
  void hold_until(Event event) noexcept override { holds_.add(std::move(event)); }

 private:
  Ownership owner_;
  Holds holds_;
};

}  // namespace
}  // namespace repliq::detail

namespace repliq {

Array adopt(Array borrowed, std::shared_ptr<const void> owner) {
  detail::ArrayAccess::set_storage(borrowed,
                                   std::make_shared<detail::ForeignStorage>(std::move(owner)));
  return borrowed;
}

void release_adopted() noexcept { detail::lingering().purge(); }

}  // namespace repliq
