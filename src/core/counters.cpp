#include <fmt/core.h>

#include <repliq/counters.hpp>

namespace repliq {

std::string to_json(const Counters& counters) {
  const auto object = [](const TransportCounters& transport) {
    return fmt::format(R"({{"transfers":{},"bytes_sent":{},"bytes_received":{},"seconds":{}}})",
                       transport.transfers, transport.bytes_sent, transport.bytes_received,
                       transport.seconds);
  };
  return fmt::format(
      R"({{"mpi":{},"tcp":{},"nccl":{},"shared_memory":{},"exported_memory":{},)"
      R"("bytes_saved_by_deltas":{},"bytes_saved_by_laziness":{},"deltas_rejected":{},)"
      R"("bytes_saved_by_compression":{},"bytes_encoded":{},)"
      R"("seconds_encoding":{},"seconds_decoding":{}}})",
      object(counters.mpi), object(counters.tcp), object(counters.nccl),
      object(counters.shared_memory), object(counters.exported_memory),
      counters.bytes_saved_by_deltas, counters.bytes_saved_by_laziness, counters.deltas_rejected,
      counters.bytes_saved_by_compression, counters.bytes_encoded, counters.seconds_encoding,
      counters.seconds_decoding);
}

}  // namespace repliq
