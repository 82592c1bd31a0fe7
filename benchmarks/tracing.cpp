#include <fmt/core.h>

#include <repliq/repliq.hpp>

#include "harness.hpp"
#include "telemetry/trace.hpp"

namespace bench {
namespace {

using repliq::detail::Trace;
using repliq::detail::TraceScope;

/// A commit of one number is the shortest call that is traced, and has one scope.
void commit() {
  const std::size_t count = check_only() ? 10 : 10'000;
  repliq::Context plain({.devices = "host"});
  repliq::Context traced({.devices = "host", .trace = "/dev/null"});
  const std::array value{1};
  const auto commits_to = [&](repliq::Context& context) {
    const repliq::Store store(context, "bench");
    return Contender{"",
                     [&, store = repliq::Store(store)]() mutable {
                       for (std::size_t i = 0; i < count; ++i)
                         store.set("a", repliq::Array::borrow(value));
                     },
                     [=] { require(store.version() % count == 0, "every commit"); }};
  };
  Trace off;
  const auto scopes = [&] {
    for (std::size_t i = 0; i < count; ++i)
      const TraceScope scope(off, Trace::Kind::local, "commit");
  };
  const std::vector<double> times =
      nanoseconds_each(count, {commits_to(plain), commits_to(traced), {"", scopes, [] {}}});
  report({"tracing.off", times[0], times[0] - times[2], "the same commit, less its scope", "ns",
          fmt::format("a scope takes {:.2g} ns", times[2])});
  report({"tracing.on", times[1], times[0], "the same commit with tracing off", "ns"});
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) { return bench::run_case(argc, argv, {{"commit", bench::commit}}); }
