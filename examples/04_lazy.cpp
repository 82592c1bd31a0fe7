// One rank trains, and the others serve from snapshots at their own pace:
//   mpirun -np 3 build/bin/example_04_lazy

#include <chrono>
#include <iostream>
#include <string>
#include <thread>

#include <repliq/repliq.hpp>

using namespace std::chrono_literals;

constexpr std::uint64_t steps = 20;
constexpr std::int64_t width = 512;

void train(repliq::Context& context, repliq::Store& weights) {
  repliq::MemoryManager& memory = context.memory();
  const repliq::Array matrix = memory.allocate(repliq::DType::bf16, {width, width},
                                               context.current_device(), {}, {.zeroed = true});
  for (std::uint64_t step = 1; step <= steps; ++step) {
    memory.fill(matrix.select(0, 0), static_cast<double>(step));  // Few elements change in a step.
    repliq::Transaction change = weights.begin();
    change.set("encoder", matrix);
    change.set("decoder", matrix);
    change.commit();  // Waits for no rank, and sends no array.
    std::this_thread::sleep_for(10ms);
  }
}

void serve(repliq::Context& context, const repliq::Store& weights) {
  const auto first_value = [&](const repliq::Array& matrix) {
    const repliq::Array one =
        context.workspaces().convert(matrix.select(0, 0).select(0, 0), repliq::DType::f32);
    return static_cast<int>(context.memory().clone(one, repliq::Device{}).values<float>()[0]);
  };
  for (std::uint64_t used = 0; used < steps;) {
    if (!weights.wait_for(used + 1, 60s)) throw std::runtime_error("the trainer has stopped");
    const repliq::Snapshot model = weights.snapshot();
    used = model.version();
    const int encoder = first_value(model.get("encoder"));  // Fetched now.
    std::this_thread::sleep_for(25ms * context.rank());     // Newer versions come meanwhile...
    const int decoder = first_value(model.get("decoder"));  // ...but this is from the same one.
    std::cout << "rank " + std::to_string(context.rank()) + " used version " +
                     std::to_string(used) + ": encoder " + std::to_string(encoder) + ", decoder " +
                     std::to_string(decoder) + "\n"
              << std::flush;
  }
}

int main() try {
  repliq::Context context;
  repliq::Store weights(context, "weights", {.mode = repliq::Sync::lazy});
  context.rank() == weights.writer() ? train(context, weights) : serve(context, weights);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
