#include <utility>

#include <repliq/allocator.hpp>

#include "core/fail.hpp"
#include "memory/pools.hpp"

namespace repliq {

Allocator::Allocator(std::shared_ptr<detail::Pools> pools, detail::CachingAllocator& allocator,
                     Device device)
    : pools_(std::move(pools)), allocator_(&allocator), device_(device) {}

void* Allocator::allocate(std::size_t bytes, Stream stream) const {
  return allocator_->allocate_raw(bytes, stream);
}

void Allocator::deallocate(void* memory) const { allocator_->deallocate_raw(memory, nullptr); }

void Allocator::deallocate(void* memory, Stream last_user) const {
  allocator_->deallocate_raw(memory, pools_->record(device_, last_user));
}

MemoryStats Allocator::stats() const { return allocator_->stats(); }
void Allocator::reset_peaks() const { allocator_->reset_peaks(); }
MemoryLimits Allocator::limits() const { return allocator_->limits(); }
void Allocator::set_limits(const MemoryLimits& limits) const { allocator_->set_limits(limits); }
void Allocator::preallocate(std::size_t bytes) const { allocator_->preallocate(bytes); }
void Allocator::trim(std::size_t keep) const { allocator_->trim(keep); }

HostResource::HostResource(Allocator allocator) : allocator_(std::move(allocator)) {
  if (allocator_.allocator_->on_gpu()) {
    detail::reject("a HostResource cannot use the memory of {}", to_string(allocator_.device_));
  }
}

void* HostResource::do_allocate(std::size_t bytes, std::size_t alignment) {
  return allocator_.allocator_->allocate_aligned(bytes > 0 ? bytes : 1, alignment);
}

void HostResource::do_deallocate(void* memory, std::size_t /*bytes*/, std::size_t /*alignment*/) {
  try {
    allocator_.deallocate(memory);
  } catch (const Error& error) {
    allocator_.pools_->log().error(error.what());  // Containers free in their destructors.
  }
}

bool HostResource::do_is_equal(const std::pmr::memory_resource& other) const noexcept {
  const auto* resource = dynamic_cast<const HostResource*>(&other);
  return resource != nullptr && resource->allocator_.allocator_ == allocator_.allocator_;
}

}  // namespace repliq
