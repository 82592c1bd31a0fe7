#include "replication/replicator.hpp"

#include <utility>

#include "replication/group_service.hpp"

namespace repliq::detail {

Replicator::Replicator(std::shared_ptr<LocalState> local_state, std::shared_ptr<Group> members)
    : local(std::move(local_state)),
      group(std::move(members)),
      bases(std::make_shared<Bases>(*local, group->rank())) {
  local->pools->reclaimers().add(bases);
}

Replicator::~Replicator() = default;

void Replicator::start_service(std::string_view store_name) {
  if (group->ranks() == 1 || service) return;
  if (!group->endpoint().allows_threads()) {
    reject(
        "store {} is lazy or has outlived its group, which needs a progress thread: start MPI with "
        "MPI_Init_thread and "
        "MPI_THREAD_MULTIPLE, or let the context start it",
        quote(store_name));
  }
  service.reset(group_service_ = new GroupService(*local, *group, bases));
}

void Replicator::drain(Call& call) const {
  const bool all_have_services = call.agree(service ? 0 : 1) == 0;
  if (all_have_services) group_service_->drain(call);
}

void Replicator::stop() const noexcept {
  if (service) service->stop();
}

}  // namespace repliq::detail
