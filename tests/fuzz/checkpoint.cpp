// An input is a safetensors file or, if it starts as JSON does, the index of one shard named "s".

#include <fstream>

#include "fuzz/fuzz.hpp"
#include "io/checkpoint_reader.hpp"

namespace repliq::fuzz {

void run(std::string_view input) {
  using namespace detail;
  const auto write = [](const Path& path, std::string_view bytes) {
    std::ofstream(path, std::ios::binary) << bytes;
    return path;
  };
  const std::array arrays{ArrayInfo{"a", DType::u8, {2}, 2}, ArrayInfo{"b", DType::f32, {}, 4}};
  static const Path shard = write("s", write_header(arrays, {}, "s") + "123456");
  const bool is_index = input.starts_with("{\"") || input.starts_with("\xef\xbb\xbf");
  const OpenCheckpoint checkpoint =
      open_checkpoint(write(is_index ? "input.index.json" : "input.safetensors", input));

  for (const auto& [file, entries] : checkpoint.shards) {
    for (const auto& [info, offset] : entries) {
      require(info.bytes == byte_size(info.dtype, info.shape), "an array is as long as its shape");
      require(offset <= file.size() && info.bytes <= file.size() - offset,
              "an array lies inside its file");
    }
  }
}

}  // namespace repliq::fuzz
