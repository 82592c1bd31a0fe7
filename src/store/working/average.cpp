#include <algorithm>
#include <bit>
#include <cmath>
#include <thread>

#include <repliq/average.hpp>

#include "comm/mpi_library.hpp"
#include "store/access.hpp"
#include "store/working/reducer.hpp"

namespace repliq::detail {
namespace {

enum class Operation { average, sum };

std::string name_of(Operation operation) { return operation == Operation::sum ? "sum" : "average"; }

bool gpus_can_reduce(const Runtime& runtime) {
  const std::vector<Device>& devices = runtime.backend().devices();
  const bool one_gpu =
      runtime.job.channel().ranks() == 1 && !runtime.backend().is_host() &&
      std::ranges::count(devices, devices[0].ordinal(), &Device::ordinal) == std::ssize(devices);
  return one_gpu || runtime.transport->gpu_sums() != nullptr;
}

/// Collective.
Terms agree_on_terms(Call& call, const Party& party, const Reducer& reducer, Operation operation) {
  MessageWriter writer;
  writer.put_text(reducer.introduce());
  for (const Party::Member& member : party.members())
    writer.put(member.copy->description_hash()).put(std::bit_cast<std::uint64_t>(member.weight));

  Terms terms{};
  std::vector<std::uint64_t> hashes;
  std::vector<double> weights;
  for (const Message& message : call.all_gather(writer.take())) {
    MessageReader reader(message);
    terms.introductions.emplace_back(reader.get_text());
    for (terms.factors.emplace_back(); !reader.done();) {
      hashes.push_back(reader.get<std::uint64_t>());
      weights.push_back(
          terms.factors.back().emplace_back(std::bit_cast<double>(reader.get<std::uint64_t>())));
    }
  }
  party.require_alike(call, hashes);
  const auto [least, most] = std::ranges::minmax(weights);
  if (most == 0) {
    call.attempt([] { reject("every weight is zero"); });
    call.agree();
  }
  if (operation == Operation::sum) return terms;

  double total = 0;  // In units of the largest, so that it cannot overflow.
  for (const double weight : weights) total += weight / most;
  for (std::vector<double>& factors : terms.factors) {
    for (double& factor : factors) factor = factor / most / total;
  }
  terms.even_mean = least == most;
  return terms;
}

/// What is queued may still write the working copies, or the caller's memory after it has gone.
void let_gpus_settle(Backend& backend) noexcept try {
  const Clock::time_point give_up = Clock::now() + std::chrono::seconds(1);
  for (const Device device : backend.devices()) {
    while (!backend.idle(backend.queue(device, Lane::collective)) && Clock::now() < give_up)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
} catch (const std::exception&) {
  // A GPU that has faulted runs nothing more.
}

/// Collective.
void reduce(Call& call, const Party& party, Operation operation, std::size_t gpu_bucket_bytes) {
  std::unique_ptr<Reducer> reducer;
  call.attempt([&] {
    party.check();
    for (const Party::Member& member : party.members()) {
      if (std::isfinite(member.weight) && member.weight >= 0) continue;
      reject("the weight on device {} is {}, and must be finite and not negative",
             member.copy->device.index(), member.weight);
    }
    reducer = gpus_can_reduce(party.runtime()) ? make_gpu_reducer(party, gpu_bucket_bytes)
                                               : make_host_reducer(party);
  });
  call.agree();
  const Terms terms = agree_on_terms(call, party, *reducer, operation);

  for (const Party::Member& member : party.members()) member.copy->lend_to(call);
  try {
    reducer->run(call, terms);
    call.attempt([&] {
      if (party.abandoned()) reject("the {} was dropped before its wait", name_of(operation));
    });
    call.agree();  // Until then others may be reading this rank's scratch memory.
  } catch (const AgreedError&) {
    for (const Party::Member& member : party.members()) member.copy->invalidate();
    throw;
  } catch (...) {
    let_gpus_settle(party.runtime().backend());
    for (const Party::Member& member : party.members()) {
      member.copy->invalidate();
      member.copy->withdraw();
    }
    throw;
  }
}

void reduce_now(const std::vector<Contribution>& contributions, Operation operation) {
  Party party(contributions);
  party.runtime().job.run(name_of(operation), [&](Call& call) {
    call.attempt([&] {
      party.check();
      party.mark_all_ready();
    });
    reduce(call, party, operation, party.runtime().settings.bucket_bytes);
  });
}

}  // namespace

class BackgroundReduction {
 public:
  BackgroundReduction(const std::vector<Contribution>& contributions, Operation operation)
      : party(contributions) {
    Runtime& runtime = party.runtime();
    const std::string description = "start_" + name_of(operation);
    if (runtime.job.channel().ranks() > 1 && !mpi_allows_threads()) {
      runtime.job.run(description, [&](Call& call) {
        call.attempt([&] {
          reject(
              "{} needs a thread: start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE, or let "
              "the context start it",
              description);
        });
        call.agree();
      });
    }
    // The first bucket cannot start before all its arrays are ready, so these are smaller.
    const std::size_t bucket_bytes = runtime.settings.bucket_bytes / 4;
    outcome_ = runtime.job.start(
        description, [=, this](Call& call) { reduce(call, party, operation, bucket_bytes); },
        [this] { party.abandon(); });
    for (const Party::Member& member : party.members()) member.copy->busy = true;
  }
  ~BackgroundReduction() {
    party.abandon();
    party.runtime().job.join();
    for (const Party::Member& member : party.members()) member.copy->busy = false;
  }

  void wait() {
    party.mark_all_ready();
    outcome_.get();
  }

  Party party;

 private:
  std::shared_future<void> outcome_;
};

Reduction Access::reduction(std::unique_ptr<BackgroundReduction> running) {
  return Reduction(std::move(running));
}

}  // namespace repliq::detail

namespace repliq {

using detail::BackgroundReduction;
using detail::Operation;

void average(const std::vector<Contribution>& contributions) {
  reduce_now(contributions, Operation::average);
}

void sum(const std::vector<Contribution>& contributions) {
  reduce_now(contributions, Operation::sum);
}

Reduction start_average(const std::vector<Contribution>& contributions) {
  return detail::Access::reduction(
      std::make_unique<BackgroundReduction>(contributions, Operation::average));
}

Reduction start_sum(const std::vector<Contribution>& contributions) {
  return detail::Access::reduction(
      std::make_unique<BackgroundReduction>(contributions, Operation::sum));
}

Reduction::Reduction(std::unique_ptr<BackgroundReduction> running) : running_(std::move(running)) {}
Reduction::Reduction(Reduction&&) noexcept = default;
Reduction::~Reduction() = default;

void Reduction::ready(std::string_view name) { running().party.mark_ready(name, std::nullopt); }

void Reduction::ready(std::string_view name, Device device) {
  running().party.mark_ready(name, device);
}

void Reduction::wait() {
  running();
  std::exchange(running_, nullptr)->wait();
}

BackgroundReduction& Reduction::running() const {
  if (!running_) detail::reject("this reduction has been waited for");
  return *running_;
}

}  // namespace repliq
