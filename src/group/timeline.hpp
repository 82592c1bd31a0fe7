#pragma once

#include <filesystem>
#include <string>

#include "core/log.hpp"
#include "net/peers.hpp"
#include "telemetry/trace.hpp"

namespace repliq::detail {

class Call;

/// The file that has every rank's trace.
class Timeline {
 public:
  Timeline(Trace& trace, const Peers& peers, const Log& log)
      : trace_(trace), peers_(peers), log_(log) {}

  /// Collective. Starts every rank's trace if rank 0 has a `path`, and can write it.
  void open(Call& call, const std::string& path);
  /// Collective. Rank 0 writes the file.
  void write(Call& call) const;
  /// For when the ranks can no longer talk: writes this one's part beside the file.
  void write_own_part() const noexcept;

 private:
  std::filesystem::path own_path() const;
  std::string own_events() const;

  Trace& trace_;
  const Peers& peers_;
  const Log& log_;
  std::filesystem::path path_;
};

}  // namespace repliq::detail
