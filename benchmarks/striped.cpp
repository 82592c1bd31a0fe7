// A load from storage that is slower than the network, with one rank on each host.

#include <mutex>
#include <thread>

#include <fmt/core.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {
namespace {

/// An eighth of the 1 Gbit/s that launch/bench.sh gives each host's link.
constexpr double storage_bytes_per_second = 1e9 / 8 / 8;

/// Returns when storage, which serves one read at a time, has delivered that many more bytes.
void wait_for_storage(std::size_t bytes) {
  using Clock = std::chrono::steady_clock;
  static std::mutex mutex;
  static Clock::time_point idle;
  const std::chrono::duration<double> time(static_cast<double>(bytes) / storage_bytes_per_second);
  std::unique_lock lock(mutex);
  const Clock::time_point end = idle =
      std::max(idle, Clock::now()) + std::chrono::duration_cast<Clock::duration>(time);
  lock.unlock();
  std::this_thread::sleep_until(end);
}

void striped() {
  const Model model = Model::resnet50();
  repliq::Context context({.devices = "host"});
  repliq::Store store(context, "weights");
  const std::filesystem::path path = temporary_checkpoint();
  const HostBuffer values(model.bytes);
  std::uint32_t generation = 0;
  const auto rewrite = [&] {
    fill({values.data(), model.bytes}, 0, ++generation);
    repliq::Store source(context, "source");
    if (rank() != 0) return;
    repliq::Transaction change = source.begin();
    for (const auto& [name, value] : model.views(values.data())) change.set(name, value);
    change.commit();
    repliq::save(source, path);
  };
  const auto contender = [&](const std::string& name, bool is_striped) {
    const auto run = [&, is_striped] {
      repliq::load(store, path, {.striped = is_striped});
      for (const Model::Part& part : model.parts) touch(store.get(part.name).data(), part.bytes);
    };
    const auto check_replicas = [&] {
      for (const Model::Part& part : model.parts)
        check(std::as_bytes(store.get(part.name).values<float>()), part.offset, generation);
    };
    return Contender{name, run, check_replicas};
  };
  report(
      fmt::format("load.striped.{}hosts", ranks()),
      race(3, rewrite,
           {contender("repliq", true), contender("one rank reads, and sends meanwhile", false)}));
  if (rank() == 0) std::filesystem::remove(path);
}

}  // namespace
}  // namespace bench

/// Takes the place of the C library's, through which repliq reads every file.
extern "C" [[gnu::visibility("default")]] ssize_t pread(int fd, void* buf, size_t nbytes,
                                                        off_t offset) {
  bench::wait_for_storage(nbytes);
  return syscall(SYS_pread64, fd, buf, nbytes, offset);
}

int main(int argc, char** argv) { return bench::run_case(argc, argv, {{"load", bench::striped}}); }
