#pragma once

#include <map>
#include <string_view>

#include <cuda.h>

#include "sim/machine.hpp"

namespace sim {

inline CUresult driver_call(const char* function, const std::function<void(Machine&)>& body) {
  return static_cast<CUresult>(run_cuda_call(function, body));
}

/// The driver's functions, by name.
using Entries = std::map<std::string_view, void*>;

template <class Function>
void* entry(Function* function) {
  return reinterpret_cast<void*>(function);
}

Entries virtual_memory_entries();

}  // namespace sim
