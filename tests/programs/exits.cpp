// Ends a job in the way that its argument names, for tests that watch from outside.

#include <csignal>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include <repliq/repliq.hpp>

namespace {

// Destroyed after main, when the CUDA runtime may be gone.
std::optional<repliq::Array> static_array;
std::optional<repliq::Allocator> static_allocator;
std::optional<repliq::Workspace> static_workspace;

void run(const std::string& way) {
  repliq::Context context;
  repliq::Store store(context, "weights");
  const std::vector<float> values(1 << 20, 1);
  const auto publish = [&] { store.broadcast({{"w", repliq::Array::borrow(values)}}, 0); };
  publish();
  if (way == "static") {
    static_array = store.get("w", context.device(0), repliq::Stream{});
    static_allocator = context.memory().allocator(context.device(0));
    static_allocator->deallocate(static_allocator->allocate(1));
    static_workspace = context.workspaces().get("w");
    static_workspace->open().allocate(1);
  }
  if (context.rank() == 1) {
    if (way == "freeze") static_cast<void>(std::raise(SIGSTOP));
    if (way == "kill") static_cast<void>(std::raise(SIGKILL));
    if (way == "throw") throw std::runtime_error("rank 1 has a bug");
    if (way == "exit") std::exit(3);  // NOLINT(concurrency-mt-unsafe)
  }
  publish();
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::string way = argc > 1 ? argv[1] : "";
    if (way != "finalize" && way != "finalize_lazy" && way != "single_thread") {
      run(way);
      return 0;
    }
    int level = way == "finalize_lazy" ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(&argc, &argv, level, &level);
    repliq::Context context;
    if (way != "finalize") repliq::Store(context, "weights", {.mode = repliq::Sync::lazy}).sync();
    MPI_Finalize();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << std::string(error.what()) + "\n";
    return 1;
  }
}
