// Usage: victim OPERATION FATE FOLDER
//
// Repeats a broadcast, fetch, average or save, until one rank meets its fate halfway through one:
// freeze, kill, or a shell command to run. Each version's arrays are full of its number. The
// folder gets each rank's pid-RANK, the file `struck` at that moment, and what survivors can save.

#include <atomic>
#include <csignal>
#include <fstream>
#include <iostream>
#include <thread>

#include <unistd.h>

#include <repliq/repliq.hpp>

namespace {

using namespace repliq;
using Path = std::filesystem::path;

class Victim {
 public:
  Victim(std::string operation, std::string fate, Path folder)
      : operation_(std::move(operation)), fate_(std::move(fate)), folder_(std::move(folder)) {
    std::ofstream(own("pid")) << getpid();
  }

  int run() try {
    for (int number = 1; number < 3; ++number) step(number);
    const std::uint64_t moved = bytes_moved();
    armed_ = context_.rank() == (operation_ == "fetch" ? 0 : context_.ranks() - 1);
    const std::jthread watcher([&](const std::stop_token& stop) {
      if (operation_ == "save") return;
      while (armed_ && bytes_moved() == moved && !stop.stop_requested()) std::this_thread::yield();
      strike();
    });
    for (int number = 3;; ++number) step(number);
  } catch (const FatalError& error) {
    std::cerr << std::string(error.what()) + "\n";
    save(*whole_, own("rescued"));
    return 1;
  }

 private:
  Path own(const std::string& name) const {
    return folder_ / (name + "-" + std::to_string(context_.rank()));
  }
  std::uint64_t bytes_moved() const {
    const Counters counters = context_.counters();
    return counters.mpi.bytes_sent + counters.mpi.bytes_received + counters.tcp.bytes_sent +
           counters.tcp.bytes_received + counters.shared_memory.bytes_received;
  }

  void strike() {
    if (!armed_.exchange(false)) return;
    std::ofstream(folder_ / "struck").put('\n');
    if (fate_ == "freeze") static_cast<void>(std::raise(SIGSTOP));
    if (fate_ == "kill") static_cast<void>(std::raise(SIGKILL));
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    if (fate_ != "freeze" && std::system(fate_.c_str()) != 0) std::abort();
  }

  void step(int number) {
    if (operation_ == "average" && whole_) return average(copy_);
    for (const NamedArray& array : copy_.arrays()) context_.memory().fill(array.value, number);
    store_.broadcast(copy_.arrays(), 0);
    const Snapshot snapshot = store_.snapshot();
    snapshot.prefetch().wait();
    whole_ = snapshot;
    // The fate may come late, and must then meet another broadcast.
    if (operation_ != "broadcast") store_.sync();
    if (operation_ != "save") return;
    save_all(store_, folder_ / "saved-{rank}", {.progress = [&](std::size_t done, std::size_t) {
               if (done > 0) strike();
             }});
  }

  std::string operation_;
  std::string fate_;
  Path folder_;
  Context context_;
  Store store_{context_, "weights", {.mode = operation_ == "fetch" ? Sync::lazy : Sync::immediate}};
  WorkingCopy copy_{
      context_, context_.device(0), {{"a", DType::f32, {4 << 20}}, {"b", DType::f32, {4 << 20}}}};
  std::optional<Snapshot> whole_;
  std::atomic<bool> armed_ = false;
};

}  // namespace

int main(int argc, char** argv) try {
  return argc == 4 ? Victim(argv[1], argv[2], argv[3]).run() : 2;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
