#pragma once

#include <optional>
#include <string>

namespace repliq::cli {

enum ExitStatus { exit_done = 0, exit_failed = 1, exit_bad_usage = 2 };

struct ReplicateArguments {
  std::string checkpoint;
  std::optional<std::string> devices;
  std::optional<std::string> save;
  std::optional<std::string> shard_bytes;
  bool lazy = false;
  bool json = false;
};

struct InspectArguments {
  std::string checkpoint;
  bool json = false;
};

struct DoctorArguments {
  std::optional<std::string> devices;
  int timeout_seconds = 30;
  bool json = false;
};

/// Every rank of the job calls these.
ExitStatus replicate(const ReplicateArguments& arguments);
ExitStatus inspect(const InspectArguments& arguments);
ExitStatus doctor(const DoctorArguments& arguments);

}  // namespace repliq::cli
