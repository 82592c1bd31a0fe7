// A training loop that stops allocating after its first pass:  build/bin/example_03_workspaces

#include <iostream>

#include <repliq/repliq.hpp>

enum class Role { activations, scratch };

// A layer says what its memory is for. Its caller decides where that lies.
repliq::Array forward(repliq::WorkspaceManager<Role>& roles, const repliq::Array& input) {
  const repliq::WorkspaceScope scratch = roles.open(Role::scratch);
  const repliq::Array halves = roles.convert(Role::scratch, input, repliq::DType::bf16);
  return roles.convert(Role::activations, halves, repliq::DType::f32);
}  // `halves` ends here, and the next layer reuses its memory.

int main() try {
  const repliq::Context context;
  const repliq::Device device = context.current_device();
  repliq::MemoryManager& memory = context.memory();

  repliq::WorkspaceManager<Role> roles(context);
  roles.set(Role::activations, "activations");
  roles.set(Role::scratch, "scratch");

  std::uint64_t requests_before = 0;
  for (int pass = 1; pass <= 4; ++pass) {
    {
      const repliq::WorkspaceScope activations = roles.open(Role::activations);
      repliq::Array values = activations.allocate(repliq::DType::f32, {128, 1024});
      memory.fill(values, pass);
      for (int layer = 0; layer < 8; ++layer) values = forward(roles, values);
    }
    const repliq::MemoryStats stats = memory.stats(device);
    const std::uint64_t requests = stats.hits + stats.misses;
    std::cout << "pass " << pass << ": " << requests - requests_before << " allocations\n";
    requests_before = requests;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
