#include "model.hpp"

#include <cstring>

#include <sys/mman.h>

#include "harness.hpp"

namespace bench {
namespace {

constexpr std::size_t huge_page = 2 << 20;

std::uint32_t value_at(std::size_t word, std::uint32_t generation) {
  // Noise, within a generation and between them, so that no codec gains from it.
  std::uint32_t mixed = static_cast<std::uint32_t>(word) * 2654435761U + generation * 0x7f4a7c15U;
  mixed = (mixed ^ mixed >> 15) * 0x85ebca6bU;
  return mixed ^ mixed >> 13;
}

void with_checkpoint(const std::filesystem::path& path,
                     const std::function<void(const repliq::Store&)>& use) {
  repliq::Context context({.devices = "host", .alone = true});
  repliq::Store store(context, "checkpoint");
  repliq::load(store, path);
  use(store);
}

}  // namespace

Model Model::of_checkpoint(const std::filesystem::path& path) {
  Model model;
  with_checkpoint(path, [&](const repliq::Store& store) {
    for (const repliq::ArrayInfo& array : store.list()) {
      model.dtype = array.dtype;
      model.add(array.name, array.shape);
    }
  });
  return model;
}

void Model::read(const std::filesystem::path& path, std::byte* flat) const {
  with_checkpoint(path, [&](const repliq::Store& store) {
    for (const Part& part : parts)
      std::memcpy(flat + part.offset, store.get(part.name).data(), part.bytes);
  });
}

Model Model::gpt2(repliq::DType dtype) {
  const std::int64_t width = check_only() ? 48 : 768;
  Model model;
  model.dtype = dtype;
  const auto add_layer = [&](const std::string& name, const repliq::Shape& weight) {
    model.add(name + ".weight", weight);
    model.add(name + ".bias", {weight[weight.size() - 1]});
  };
  model.add("wte.weight", {50257, width});
  model.add("wpe.weight", {1024, width});
  for (int layer = 0; layer < 12; ++layer) {
    const std::string block = "h." + std::to_string(layer);
    add_layer(block + ".ln_1", {width});
    add_layer(block + ".attn.c_attn", {width, 3 * width});
    add_layer(block + ".attn.c_proj", {width, width});
    add_layer(block + ".ln_2", {width});
    add_layer(block + ".mlp.c_fc", {width, 4 * width});
    add_layer(block + ".mlp.c_proj", {4 * width, width});
  }
  add_layer("ln_f", {width});
  return model;
}

Model Model::resnet50() {
  Model model;
  const auto add_convolution = [&](const std::string& name, std::int64_t out, std::int64_t in,
                                   std::int64_t size) {
    model.add(name + ".weight", {out, in, size, size});
    model.add(name + ".bn.weight", {out});
    model.add(name + ".bn.bias", {out});
  };
  std::int64_t width = check_only() ? 8 : 64;
  std::int64_t channels = width;
  add_convolution("stem", width, 3, 7);
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      const std::string name = "width" + std::to_string(width) + "." + std::to_string(block);
      add_convolution(name + ".conv1", width, channels, 1);
      add_convolution(name + ".conv2", width, width, 3);
      add_convolution(name + ".conv3", 4 * width, width, 1);
      if (block == 0) add_convolution(name + ".downsample", 4 * width, channels, 1);
      channels = 4 * width;
    }
    width *= 2;
  }
  model.add("fc.weight", {1000, channels});
  model.add("fc.bias", {1000});
  return model;
}

Model Model::uniform(int arrays, std::int64_t elements) {
  Model model;
  for (int i = 0; i < arrays; ++i) model.add("layers." + std::to_string(i) + ".weight", {elements});
  return model;
}

void Model::add(const std::string& name, const repliq::Shape& shape) {
  parts.push_back({name, shape, bytes, repliq::byte_size(dtype, shape)});
  bytes += parts.back().bytes;
}

std::vector<repliq::NamedArray> Model::views(std::byte* flat, repliq::Device device) const {
  std::vector<repliq::NamedArray> arrays;
  arrays.reserve(parts.size());
  for (const Part& part : parts) {
    arrays.push_back(
        {part.name, repliq::Array::borrow(flat + part.offset, dtype, part.shape, device)});
  }
  return arrays;
}

HostBuffer::HostBuffer(std::size_t bytes)
    : memory_(static_cast<std::byte*>(
                  std::aligned_alloc(huge_page, (bytes / huge_page + 1) * huge_page)),
              std::free) {
  madvise(data(), bytes, MADV_HUGEPAGE);
  std::memset(data(), 1, bytes);
}

void fill(std::span<std::byte> bytes, std::size_t offset, std::uint32_t generation) {
  auto* words = reinterpret_cast<std::uint32_t*>(bytes.data());
  for (std::size_t i = 0; i < bytes.size() / 4; ++i)
    words[i] = value_at(offset / 4 + i, generation);
}

void check(std::span<const std::byte> bytes, std::size_t offset, std::uint32_t generation) {
  const auto* words = reinterpret_cast<const std::uint32_t*>(bytes.data());
  std::uint32_t differences = 0;
  for (std::size_t i = 0; i < bytes.size() / 4; ++i) {
    differences |= words[i] ^ value_at(offset / 4 + i, generation);
  }
  require(differences == 0, "the root's bytes");
}

void touch(const void* data, std::size_t bytes) {
  const auto* memory = static_cast<const volatile char*>(data);
  for (std::size_t at = 0; at < bytes; at += 4096) static_cast<void>(memory[at]);
}

}  // namespace bench
