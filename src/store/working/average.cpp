#include <utility>

#include <repliq/average.hpp>

#include "store/access.hpp"
#include "store/working/reductions.hpp"

namespace repliq {

using detail::Operation;

namespace {

detail::Job& job_of(detail::Reductions& running) { return running.party().runtime().job; }

Reduction start(Contributions contributions, Operation operation) {
  const std::shared_ptr<detail::Runtime>& runtime = detail::runtime_of(contributions);
  runtime->reductions->start(contributions, operation);
  return detail::Access::reduction({runtime, runtime->reductions.get()});
}

}  // namespace

void average(Contributions contributions) {
  detail::runtime_of(contributions)->reductions->run(contributions, Operation::average);
}

void sum(Contributions contributions) {
  detail::runtime_of(contributions)->reductions->run(contributions, Operation::sum);
}

Reduction start_average(Contributions contributions) {
  return start(contributions, Operation::average);
}

Reduction start_sum(Contributions contributions) { return start(contributions, Operation::sum); }

Reduction::~Reduction() {
  if (running_ && !job_of(*running_).is_forked()) running_->finish();
}

void Reduction::ready(std::string_view name) { running().party().mark_ready(name, std::nullopt); }

void Reduction::ready(std::string_view name, Device device) {
  running().party().mark_ready(name, device);
}

void Reduction::wait() {
  running().wait();
  if (const std::exception_ptr error = std::exchange(running_, nullptr)->finish())
    std::rethrow_exception(error);
}

detail::Reductions& Reduction::running() const {
  if (!running_) detail::reject("this reduction has been waited for");
  job_of(*running_).refuse_if_forked("a reduction");
  return *running_;
}

}  // namespace repliq
