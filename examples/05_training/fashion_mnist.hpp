#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include <zlib.h>

/// One half of Fashion-MNIST, by Zalando Research, from IDX files that may be compressed.
struct FashionMnist {
  static constexpr int pixels = 28 * 28;
  static constexpr int classes = 10;

  FashionMnist(const std::filesystem::path& folder, const std::string& half, int count)
      : images(read(folder / (half + "-images-idx3-ubyte"), 3, count * pixels)),
        labels(read(folder / (half + "-labels-idx1-ubyte"), 1, count)) {
    for (const int label : labels) {
      if (label >= classes)
        throw std::runtime_error("a label in " + folder.string() + " is above 9");
    }
  }

  std::vector<std::uint8_t> images;
  std::vector<std::uint8_t> labels;

 private:
  static std::vector<std::uint8_t> read(std::filesystem::path path, int dimensions, int bytes) {
    if (!exists(path)) path += ".gz";
    const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
    if (!file)
      throw std::runtime_error("cannot open " + path.string() +
                               "; install dataset-fashion-mnist, or give --data");
    const int header = 4 + 4 * dimensions;
    std::vector<std::uint8_t> all(header + bytes + 1);
    if (gzread(file.get(), all.data(), all.size()) != header + bytes || all[3] != dimensions)
      throw std::runtime_error(path.string() + " is damaged, or is not Fashion-MNIST");
    return {all.begin() + header, all.end() - 1};
  }
};
