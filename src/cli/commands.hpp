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

struct ServeArguments {
  std::string checkpoint;
  std::string listen = "127.0.0.1:0";
  std::string name = "checkpoint";
  bool watch = false;
  double settle_seconds = 1;
  double lease_seconds = 10;
  std::optional<std::string> pin_limit;
};

struct FetchArguments {
  std::string address;
  std::string save;
  std::optional<std::string> shard_bytes;
  bool follow = false;
  int timeout_seconds = 30;
};

struct StatusArguments {
  std::string address;
  bool json = false;
  bool prometheus = false;
  int timeout_seconds = 10;
};

/// These three are one process each, whatever launched it.
ExitStatus serve(const ServeArguments& arguments);
ExitStatus fetch(const FetchArguments& arguments);
ExitStatus status(const StatusArguments& arguments);

/// Every rank of the job calls these.
ExitStatus replicate(const ReplicateArguments& arguments);
ExitStatus inspect(const InspectArguments& arguments);
ExitStatus doctor(const DoctorArguments& arguments);

}  // namespace repliq::cli
