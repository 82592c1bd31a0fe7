#include "net/open_endpoint.hpp"

#include <repliq/interop.hpp>

#include "core/fail.hpp"
#include "core/launch.hpp"
#include "net/launchers.hpp"
#include "net/lone_endpoint.hpp"
#include "net/mpi/endpoint.hpp"
#include "net/tcp/join.hpp"

namespace repliq::detail {

std::unique_ptr<Endpoint> open_endpoint(std::optional<MPI_Comm> communicator,
                                        const Options& options) {
  const std::array<std::pair<bool, std::string_view>, 4> ways{
      {{communicator.has_value(), "a communicator"},
       {options.alone.value_or(false), "`alone`"},
       {options.all_gather != nullptr, "`all_gather`"},
       {options.rendezvous.has_value(), "`rendezvous`"}}};
  for (std::string_view first; const auto& [given, name] : ways) {
    if (given && !first.empty()) reject("give {} or {}, not both", first, name);
    if (given) first = name;
  }
  const Launch launch = communicator ? Launch{} : resolve_launch(options);
  if ((options.rank || options.world_size) && launch.rendezvous.empty())
    reject(
        "the options `rank` and `world_size` need a rendezvous address, at which the ranks meet");

  if (communicator) return make_mpi_endpoint(*communicator);
  if (launch.alone) return std::make_unique<LoneEndpoint>();
  if (launch.uses_tcp) return join_over_tcp(launch, options);

  std::unique_ptr<Endpoint> world = join_mpi_world();
  const std::optional<LaunchOfSeveral> several = find_launch_of_several();
  if (world->peers().ranks() > 1 || !several) return world;
  world->close(true);
  reject(
      "this process was started as one of several ({}), but MPI makes it a job of one rank. {}; or "
      "let the ranks meet over TCP, with REPLIQ_RENDEZVOUS=HOST:PORT, RANK, WORLD_SIZE and "
      "REPLIQ_TOKEN; or in Python, make PyTorch's process group first; or ask for one rank on "
      "purpose, with the option `alone` or REPLIQ_ALONE=1",
      several->evidence, several->remedy);
}

}  // namespace repliq::detail

namespace repliq {

bool leaves_ranks_to_mpi(const Options& options) {
  const detail::Launch launch = detail::resolve_launch(options);
  return !launch.alone && !launch.uses_tcp;
}

std::chrono::milliseconds start_timeout_of(Options options) {
  options.all_gather = [](const std::string& own) { return std::vector{own}; };
  return detail::resolve_launch(options).start_timeout;
}

}  // namespace repliq
