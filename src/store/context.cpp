#include <utility>

#include <repliq/context.hpp>

#include "store/access.hpp"
#include "store/runtime.hpp"

namespace repliq {

Context::Context(const Options& options)
    : runtime_(std::make_shared<detail::Runtime>(std::nullopt, options)) {}

Context::Context(MPI_Comm communicator, const Options& options)
    : runtime_(std::make_shared<detail::Runtime>(communicator, options)) {}

Context::Context(std::shared_ptr<detail::Runtime> runtime) : runtime_(std::move(runtime)) {}

Context::~Context() { runtime_->close(); }

int Context::rank() const noexcept { return runtime_->rank(); }
int Context::ranks() const noexcept { return runtime_->job.channel().ranks(); }
int Context::node() const noexcept { return runtime_->job.channel().node(); }
int Context::nodes() const noexcept { return runtime_->job.channel().nodes(); }
int Context::local_rank() const noexcept { return runtime_->job.channel().local_rank(); }

std::span<const Device> Context::devices() const noexcept { return runtime_->backend().devices(); }

Device Context::device(int index) const {
  if (index < 0 || index >= std::ssize(devices())) {
    detail::reject("there is no device {}; this rank has {}", index, devices().size());
  }
  return devices()[index];
}

std::size_t Context::index_of(Device device) const { return runtime_->backend().index_of(device); }

Device Context::current_device() const { return runtime_->current_device(); }

MemoryManager& Context::memory() const noexcept { return *runtime_->memory; }

Workspaces& Context::workspaces() const noexcept { return *runtime_->workspaces; }

Counters Context::counters() const { return runtime_->traffic.read(); }

bool Context::failed() const noexcept { return runtime_->job.failed(); }

DeviceScope::DeviceScope(const Context& context, Device device)
    : runtime_(detail::Access::runtime(context)) {
  const std::size_t index = context.index_of(device);
  previous_ordinal_ = runtime_->backend().activate(device.ordinal());
  runtime_->backend().push_current_device(index);
}

DeviceScope::~DeviceScope() {
  runtime_->backend().pop_current_device();
  try {
    runtime_->backend().activate(previous_ordinal_);
  } catch (const std::exception& error) {
    runtime_->job.log().error(error.what());
  }
}

}  // namespace repliq
