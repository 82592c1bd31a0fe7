#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "core/array_access.hpp"
#include "dlpack.hpp"
#include "memory/storage.hpp"
#include "module.hpp"

namespace repliq::python {
namespace {

/// Calls the producer's deleter as it goes.
using Ownership = std::shared_ptr<const void>;

bool is_over(const std::vector<detail::Event>& work) noexcept try {
  return std::ranges::all_of(work, detail::done);
} catch (const std::exception&) {
  return true;  // A GPU that has faulted runs nothing more.
}

/// Tensors that GPU work of ours still uses, though every array over them has gone. Their
/// producer's allocator would hand them to another stream.
class Lingering {
 public:
  void add(Ownership tensor, std::vector<detail::Event> work) {
    if (is_over(work)) return;
    const std::lock_guard lock(mutex_);
    tensors_.emplace_back(std::move(tensor), std::move(work));
    any_ = true;
  }
  void sweep() {
    if (!any_.load(std::memory_order_relaxed)) return;
    decltype(tensors_) swept;  // Deleters take the GIL, and so run outside the lock.
    std::unique_lock lock(mutex_);
    swept.swap(tensors_);
    lock.unlock();
    swept.remove_if([](const auto& entry) { return is_over(entry.second); });
    lock.lock();
    tensors_.splice(tensors_.end(), swept);
    any_ = !tensors_.empty();
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> any_ = false;
  std::list<std::pair<Ownership, std::vector<detail::Event>>> tensors_;
};

Lingering& lingering() {
  static auto* const list = new Lingering;  // No deleter may run after Python has gone.
  return *list;
}

class ForeignStorage final : public detail::Storage {
 public:
  explicit ForeignStorage(Ownership tensor) : tensor_(std::move(tensor)) {}
  ~ForeignStorage() override { lingering().add(std::move(tensor_), holds_.take()); }
  void hold_until(detail::Event event) noexcept override { holds_.add(std::move(event)); }

 private:
  Ownership tensor_;
  detail::Holds holds_;
};

DType dtype_of_tensor(const dlpack::Tensor& tensor, std::uint64_t flags) {
  const auto [code, width, lanes] = tensor.dtype;
  for (const dlpack::Type& type : dlpack::types) {
    const bool packed = width >= 8 || (flags & dlpack::padded) == 0;
    if (type.code == code && bits(type.dtype) == width && lanes == 1 && packed) return type.dtype;
  }
  detail::reject(
      "its dtype (DLPack's code {}, with {} bits and {} lanes) is not one of safetensors'", code,
      width, lanes);
}

Array view_of(const dlpack::Tensor& tensor, std::uint64_t flags, Device device, Ownership owner) {
  const auto dims = [&](const std::int64_t* values) {
    return Dims(std::span(values, values != nullptr ? tensor.ndim : 0));
  };
  void* data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const DType dtype = dtype_of_tensor(tensor, flags);
  Array array = (flags & dlpack::read_only) != 0
                    ? Array::borrow(static_cast<const void*>(data), dtype, dims(tensor.shape),
                                    device, dims(tensor.strides))
                    : Array::borrow(data, dtype, dims(tensor.shape), device, dims(tensor.strides));
  detail::ArrayAccess::set_storage(array, std::make_shared<ForeignStorage>(std::move(owner)));
  return array;
}

/// Null if the capsule has something else.
template <class Managed>
std::shared_ptr<Managed> take(nb::handle capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::name) == 0) return nullptr;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), Managed::name));
  PyCapsule_SetName(capsule.ptr(), Managed::used_name);
  return {managed, [](Managed* taken) {
            if (taken->deleter != nullptr) enter_python([&] { taken->deleter(taken); });
          }};
}

/// `device` is the context's that the tensor lies on, or null for host memory.
Array import_array(nb::handle capsule, std::optional<Device> device) {
  if (const auto legacy = take<dlpack::LegacyManaged>(capsule))
    return view_of(legacy->tensor, 0, device.value_or(Device{}), legacy);
  const auto managed = take<dlpack::Managed>(capsule);
  if (!managed) detail::reject("its __dlpack__ gave no unused DLPack capsule");
  if (managed->major != 1) detail::reject("it speaks DLPack {}, and repliq 1", managed->major);
  return view_of(managed->tensor, managed->flags, device.value_or(Device{}), managed);
}

}  // namespace

void release_finished_imports() noexcept { lingering().sweep(); }

void bind_dlpack_import(nb::module_& module) {
  module.def("import_array", import_array, nb::arg(), nb::arg().none(), Brief());
}

}  // namespace repliq::python
