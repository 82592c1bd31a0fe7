#include <chrono>
#include <functional>

#include <fmt/format.h>

#include <repliq/repliq.hpp>

#include "cli/job.hpp"
#include "cli/lazy.hpp"
#include "cli/output.hpp"
#include "cli/progress_bar.hpp"

namespace repliq::cli {
namespace {

struct Outcome {
  SyncReport loaded;
  VerifyReport verified;
  double load_seconds = 0;
  double verify_seconds = 0;
  std::optional<double> save_seconds;

  double gigabytes_per_second() const {
    return static_cast<double>(loaded.bytes) / load_seconds / 1e9;
  }
  std::string transport() const {
    if (loaded.transports.empty()) return "none";
    return fmt::to_string(fmt::join(loaded.transports, " + "));
  }
};

double seconds_of(const std::function<void()>& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Outcome run(Context& context, const ReplicateArguments& arguments, std::size_t shard_bytes) {
  Store store(context, "checkpoint", {.mode = arguments.lazy ? Sync::lazy : Sync::immediate});
  Outcome outcome;
  outcome.load_seconds = seconds_of([&] {
    ProgressBar bar("replicating");
    outcome.loaded =
        load(store, arguments.checkpoint, {.progress = std::ref(bar), .on_devices = true});
    if (arguments.lazy) fetch_everything(store);
  });
  if (arguments.lazy) outcome.loaded.transports = transports_used(context);
  outcome.verify_seconds = seconds_of([&] { outcome.verified = store.verify(); });
  if (arguments.save && outcome.verified.mismatches.empty()) {
    outcome.save_seconds = seconds_of([&] {
      ProgressBar bar("saving");
      save_all(store, *arguments.save, {.shard_bytes = shard_bytes, .progress = std::ref(bar)});
    });
  }
  return outcome;
}

const char* backend_of(const Context& context) {
  return context.device(0).is_host() ? "host" : "cuda";
}

void report_in_json(const Context& context, const ReplicateArguments& arguments,
                    const Outcome& outcome) {
  JsonOutput json;
  json.text("checkpoint").text(arguments.checkpoint);
  json.text("arrays").Uint64(outcome.loaded.arrays);
  json.text("bytes").Uint64(outcome.loaded.bytes);
  json.text("backend").text(backend_of(context));
  json.text("nodes").Int(context.nodes());
  json.text("ranks").Int(context.ranks());
  json.text("replicas").Uint64(outcome.verified.replicas);
  json.text("transports").StartArray();
  for (const std::string& transport : outcome.loaded.transports) json.text(transport);
  json.EndArray();
  json.text("seconds").Double(outcome.load_seconds);
  json.text("gigabytes_per_second").Double(outcome.gigabytes_per_second());
  json.text("digest").text(fmt::format("{:016x}", outcome.verified.digest));
  json.text("verify_seconds").Double(outcome.verify_seconds);
  if (outcome.save_seconds) {
    json.text("saved").text(*arguments.save);
    json.text("save_seconds").Double(*outcome.save_seconds);
  }
  const std::string counters = to_json(context.counters());
  json.text("counters").RawValue(counters.data(), counters.size(), rapidjson::kObjectType);
  json.print();
}

void report_in_text(const Context& context, const ReplicateArguments& arguments,
                    const Outcome& outcome) {
  fmt::print("checkpoint  {}\n", printable(arguments.checkpoint));
  fmt::print("size        {}, {} ({} bytes)\n", count_of(outcome.loaded.arrays, "array"),
             format_size(outcome.loaded.bytes), outcome.loaded.bytes);
  fmt::print("job         {} on {}, {} ({})\n", count_of(context.ranks(), "rank"),
             count_of(context.nodes(), "node"), count_of(outcome.verified.replicas, "device"),
             backend_of(context));
  fmt::print("transport   {}\n", outcome.transport());
  fmt::print("replicated  {:.3f} s, {:.2f} GB/s\n", outcome.load_seconds,
             outcome.gigabytes_per_second());
  fmt::print("verified    {:.3f} s, digest {:016x} on every device\n", outcome.verify_seconds,
             outcome.verified.digest);
  if (outcome.save_seconds) {
    fmt::print("saved       {:.3f} s, {}\n", *outcome.save_seconds, printable(*arguments.save));
  }
}

std::string describe_mismatches(const VerifyReport& report) {
  const VerifyReport::Mismatch& first = report.mismatches.front();
  return fmt::format("replicas differ in {}, first array {} on rank {}, device {}",
                     count_of(report.mismatches.size(), "place"), printable(first.name), first.rank,
                     first.device);
}

}  // namespace

ExitStatus replicate(const ReplicateArguments& arguments) {
  std::size_t shard_bytes = 0;
  std::optional<Context> context;
  try {
    if (arguments.shard_bytes) shard_bytes = parse_size(*arguments.shard_bytes);
    context.emplace(Options{.devices = arguments.devices});
    const Outcome outcome = run(*context, arguments, shard_bytes);
    if (!outcome.verified.mismatches.empty()) {
      return fail_together(describe_mismatches(outcome.verified), exit_failed);
    }
    if (context->rank() == 0)
      (arguments.json ? report_in_json : report_in_text)(*context, arguments, outcome);
    return exit_done;
  } catch (const FatalError& error) {
    context.reset();  // Which leaves this rank's trace.
    abort_job(error.what());
  } catch (const Error& error) {
    const bool bad_usage = !context && error.code() == ErrorCode::invalid_argument;
    return fail_together(error.what(), bad_usage ? exit_bad_usage : exit_failed);
  }
}

}  // namespace repliq::cli
