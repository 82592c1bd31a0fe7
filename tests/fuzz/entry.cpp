#include <repliq/error.hpp>

#include "fuzz/fuzz.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    repliq::fuzz::run({reinterpret_cast<const char*>(data), size});
  } catch (const repliq::Error& error) {
    repliq::fuzz::require(*error.what() != '\0', "a refusal gives its cause");
  }
  return 0;
}
