#include "device/host/host_backend.hpp"

#include "device/host/kernels.hpp"
#include "device/host/pages.hpp"

namespace repliq::detail {
namespace {

class HostBackend final : public Backend {
 public:
  using Backend::Backend;

  std::unique_ptr<Upstream> device_memory(Device /*device*/, bool direct) override {
    return direct ? make_host_malloc() : make_host_pages();
  }
  std::unique_ptr<Upstream> pinned_memory(bool direct) override {
    return device_memory({}, direct);
  }

  Queue queue(Device device, Lane /*lane*/) const override { return {device}; }
  bool idle(Queue /*queue*/) override { return true; }
  bool capturing(Queue /*queue*/) noexcept override { return false; }
  Event record(Queue /*queue*/) override { return nullptr; }
  void order_after(Queue /*queue*/, const Event& /*event*/) override {}

  void copy(std::byte* target, Device /*target_device*/, ConstBytes source,
            Device /*source_device*/, Queue /*queue*/) override {
    copy_bytes(target, source);
  }
  void gather(Bytes target, const std::byte* source, const ByteLayout& layout,
              Queue /*queue*/) override {
    gather_bytes(target.data(), source, layout);
  }
  void scatter(std::byte* target, const ByteLayout& layout, ConstBytes source,
               Queue /*queue*/) override {
    scatter_bytes(target, layout, source.data());
  }
  void fill(std::byte* target, const ByteLayout& layout, std::size_t /*bytes*/,
            std::uint64_t pattern, Queue /*queue*/) override {
    fill_bytes(target, layout, pattern);
  }
  void convert(const Conversion& conversion, Queue /*queue*/) override {
    convert_on_host(conversion);
  }
  void combine(const Combination& job, Queue /*queue*/) override { combine_on_host(job); }
  std::size_t digest_scratch_bytes(std::size_t /*bytes*/, std::size_t /*runs*/) const override {
    return 0;
  }
  DigestReader digest(std::span<const ConstBytes> runs, Bytes /*scratch*/, Bytes /*pinned_scratch*/,
                      Queue /*queue*/) override {
    std::vector<std::uint64_t> digests;
    digests.reserve(runs.size());
    for (const ConstBytes run : runs) digests.push_back(digest_bytes(run));
    return [digests = std::move(digests)] { return digests; };
  }

  int activate(int ordinal) override { return ordinal; }
};

}  // namespace

std::shared_ptr<Backend> make_host_backend(int devices) {
  std::vector<Device> list;
  list.reserve(static_cast<std::size_t>(devices));
  for (int index = 0; index < devices; ++index) list.emplace_back(DeviceKind::host, index, 0);
  return std::make_shared<HostBackend>(std::move(list));
}

}  // namespace repliq::detail
