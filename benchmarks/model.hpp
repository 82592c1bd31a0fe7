#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <repliq/repliq.hpp>

namespace bench {

/// The shapes of a set of arrays, and their places in one flat buffer.
struct Model {
  struct Part {
    std::string name;
    repliq::Shape shape;
    std::size_t offset;
    std::size_t bytes;
  };

  /// The 148 parameters of GPT-2 (124M), or a toy like it when only checking.
  static Model gpt2(repliq::DType dtype = repliq::DType::f32);
  /// The 161 parameters of ResNet-50, or a toy.
  static Model resnet50();
  static Model uniform(int arrays, std::int64_t elements);
  /// The arrays of a checkpoint, which have one dtype.
  static Model of_checkpoint(const std::filesystem::path& path);

  void read(const std::filesystem::path& path, std::byte* flat) const;
  std::vector<repliq::NamedArray> views(std::byte* flat, repliq::Device device = {}) const;

  repliq::DType dtype = repliq::DType::f32;
  std::vector<Part> parts;
  std::size_t bytes = 0;

 private:
  void add(const std::string& name, const repliq::Shape& shape);
};

/// An application's own memory, already touched, in huge pages where the kernel gives them.
class HostBuffer {
 public:
  explicit HostBuffer(std::size_t bytes);
  std::byte* data() const { return memory_.get(); }

 private:
  std::unique_ptr<std::byte, void (*)(void*)> memory_;
};

/// Writes, or checks, the values that the bytes at `offset` of a model have in `generation`.
void fill(std::span<std::byte> bytes, std::size_t offset, std::uint32_t generation);
void check(std::span<const std::byte> bytes, std::size_t offset, std::uint32_t generation);

/// Reads one byte of each page.
void touch(const void* data, std::size_t bytes);

}  // namespace bench
