// Ten times the bytes, or the arrays, should cost about ten times the time and the memory.

#include <algorithm>
#include <map>
#include <optional>

#include <fmt/core.h>

#include "harness.hpp"
#include "model.hpp"

namespace bench {
namespace {

/// The milliseconds of each call, and the megabytes of the job.
std::map<std::string, double> costs_of(const Model& model) {
  const HostBuffer values(model.bytes);
  fill({values.data(), model.bytes}, 0, 1);
  const std::vector<repliq::NamedArray> arrays = model.views(values.data());
  const std::filesystem::path path = temporary_checkpoint();
  repliq::Context context({.devices = "host"});
  const double idle = job_megabytes();
  repliq::Store store(context, "immediate");
  repliq::Store lazy(context, "lazy", {.mode = repliq::Sync::lazy});
  store.broadcast(arrays, 0);
  if (rank() == 0) repliq::save(store, path);
  repliq::WorkingCopy copy = store.checkout(context.device(0));

  const Model::Part& last = model.parts.back();
  const auto has_last = [&](const auto& array) {
    check(std::as_bytes(array.template values<float>()), last.offset, 1);
  };
  const auto store_has_last = [&] { has_last(store.get(last.name)); };
  const std::vector<Contender> calls{
      {"broadcast", [&] { store.broadcast(arrays, 0); }, store_has_last},
      {"load", [&] { repliq::load(store, path); }, store_has_last},
      {"verify", [&] { require(store.verify().mismatches.empty(), "no drift"); }, [] {}},
      {"average", [&] { repliq::average(copy); }, [] {}},
      {"pull", [&] { copy.pull(store); }, [&] { has_last(copy[last.name]); }},
      {"fetch",
       [&] {
         lazy.broadcast(arrays, 0);
         lazy.snapshot().prefetch().wait();
       },
       [&] { has_last(lazy.get(last.name)); }}};
  std::map<std::string, double> costs;
  for (const Timing& timing : race(
           5, [] {}, calls)) {
    costs[timing.name] = timing.median_ms;
  }
  costs["memory"] = job_megabytes() - idle;
  if (rank() == 0) std::filesystem::remove(path);
  return costs;
}

void compare(std::string_view what, const Model& small, const Model& large) {
  const std::map<std::string, double> once = costs_of(small);
  for (const auto& [name, cost] : costs_of(large)) {
    report({fmt::format("scaling.{}.{}", what, name), cost, 10 * once.at(name),
            "ten times the cost of a tenth", name == "memory" ? "MB" : "ms"});
  }
}

void bytes() {
  const std::int64_t elements = check_only() ? 100 : 400'000;
  compare("bytes", Model::uniform(100, elements), Model::uniform(100, 10 * elements));
}

void arrays() {
  const int count = check_only() ? 10 : 20'000;
  compare("arrays", Model::uniform(count, 256), Model::uniform(10 * count, 256));
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_case(argc, argv, {{"bytes", bench::bytes}, {"arrays", bench::arrays}},
                         MPI_THREAD_MULTIPLE);
}
