#pragma once

#include <cstddef>
#include <span>

#include <repliq/workspace_config.hpp>

#include "core/unique_handle.hpp"
#include "device/host/pages.hpp"
#include "device/host/shared_mapping.hpp"

namespace repliq::detail {

/// The mapped file of a workspace. It is grown if need be, and never cut or cleared.
class BackingFile {
 public:
  explicit BackingFile(const WorkspaceConfig& config);

  /// The part for one of the cycles that are alive at once.
  std::span<std::byte> buffer(std::size_t index) const {
    return range_.bytes().subspan(index * capacity_, capacity_);
  }

 private:
  Descriptor file_;
  std::size_t capacity_;
  AddressRange range_;
  std::unique_ptr<ForkHook> mapping_;
};

}  // namespace repliq::detail
