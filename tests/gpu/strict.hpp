#pragma once

#include <optional>

#include "gpu/streams.hpp"
#include "sim/control.hpp"

namespace repliq::test {

using namespace std::chrono_literals;

/// Conditions under which the simulator notices any missing wait. Every free goes straight to the
/// driver, which objects if the host has not seen the end of some use, and the GPUs lag far enough
/// behind for a query to find them busy. Each test also expects that it has objected to nothing.
class Strict : public ::testing::Test {
 protected:
  static constexpr std::int64_t size = 40'000;

  explicit Strict(Options options = {}) : context(direct(std::move(options))) {
    sim::slow_down(5ms);
    sim::start_collecting_violations();
  }
  void TearDown() override {
    free_what_can_be();
    sim::heal();
    EXPECT_THAT(sim::stop_collecting_violations(), IsEmpty());
  }

  static Options direct(Options options) {
    options.allocator = AllocatorMode::direct;
    return options;
  }
  /// Memory for which the host has seen no work is freed, and so is all that has waited long
  /// enough.
  void free_what_can_be() {
    sim::let_work_finish();
    // One at a time, since what one allocator learns of a stream would cover for the next.
    for (const Device each : context.devices()) memory.allocator(each).trim();
    memory.purge();
  }
  /// Ready for any stream.
  Array ready(DType dtype = DType::u8, std::int64_t count = size) {
    return ready_on(device, dtype, count);
  }
  Array ready_on(Device where, DType dtype = DType::u8, std::int64_t count = size) {
    Array array = memory.allocate(dtype, {count}, where);
    const DeviceScope on_its_gpu(context, where);
    EXPECT_CUDA(cudaStreamSynchronize(nullptr));
    return array;
  }
  /// With a write still queued on `home`, to which it belongs.
  Array busy(DType dtype = DType::u8, std::int64_t count = size) {
    Array array = memory.allocate(dtype, {count}, device, home.get());
    home.fill(array, 1);
    return array;
  }
  /// Queues a read on `stream`, behind repliq's back.
  void peek(const Array& array, const UserStream& stream) {
    const Array& sink =
        sinks_.emplace_back(memory.allocate(DType::u8, {1}, array.device(), stream.get()));
    EXPECT_CUDA(
        cudaMemcpyAsync(sink.mutable_data(), array.data(), 1, cudaMemcpyDefault, stream.get()));
  }

  /// Runs `action` again and again, and fails each of its calls of each function in turn.
  void fail_each_call(
      const std::vector<std::string>& functions, const std::function<void()>& action,
      const std::function<void()>& tidy = [] {}) {
    int failures = 0;
    for (const std::string& function : functions) {
      for (int skip = 0, pending = 0; pending == 0; ++skip) {
        arm_ = [&] { sim::fail(function, cudaErrorUnknown, skip); };
        try {
          action();
        } catch (const Error&) {
          ++failures;
        }
        pending = static_cast<int>(sum_over_ranks(sim::has_fault_pending() ? 1 : 0));
        sim::heal();
        tidy();
        free_what_can_be();
      }
    }
    EXPECT_GT(sum_over_ranks(failures), 0);
  }
  /// For that action: from here on.
  void start_failing() const { arm_(); }

  Context context;
  MemoryManager& memory = context.memory();
  const Device device = context.device(0);
  const Device other_device = context.devices().back();
  const DeviceScope scope{context, device};
  UserStream home{context, device};
  UserStream side{context, device};
  UserStream on_other_device{context, other_device};

 private:
  std::vector<Array> sinks_;
  std::function<void()> arm_;
};

}  // namespace repliq::test
