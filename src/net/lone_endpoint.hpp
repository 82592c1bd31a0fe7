#pragma once

#include <array>
#include <climits>

#include <unistd.h>

#include "net/endpoint.hpp"

namespace repliq::detail {

/// The endpoint of a process that has no peers.
class LoneEndpoint final : public Endpoint {
 public:
  LoneEndpoint() {
    std::array<char, HOST_NAME_MAX + 1> host{};
    gethostname(host.data(), HOST_NAME_MAX);
    peers_ = {0, 0, {{"", host.data()}}};
  }

  const Peers& peers() const noexcept override { return peers_; }
  Meter& meter_in(Traffic& traffic) const noexcept override { return traffic.tcp; }
  Request send(std::span<const std::byte>, int to, Tag) override {
    reject("there is no rank {}", to);
  }
  Request receive(std::span<std::byte>, int from, Tag) override {
    reject("there is no rank {}", from);
  }
  std::optional<Incoming> next_message(Tag) override { return std::nullopt; }
  void poll(std::span<Request>) override {}
  void close(bool) noexcept override {}

 private:
  Peers peers_;
};

}  // namespace repliq::detail
