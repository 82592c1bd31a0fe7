// Commits a small model as one version, replicates it, and saves it:
//   mpirun -np 2 build/bin/example_02_checkpoint model.safetensors

#include <iostream>
#include <numeric>
#include <vector>

#include <repliq/repliq.hpp>

int main(int argc, char** argv) try {
  repliq::Context context;
  repliq::Store weights(context, "weights");

  if (context.rank() == weights.writer()) {
    constexpr std::int64_t width = 1024;
    std::vector<float> values(width * width);
    repliq::Transaction change = weights.begin();
    for (int layer = 0; layer < 16; ++layer) {
      // The store takes a copy, so the buffer can be used again at once.
      std::iota(values.begin(), values.end(), static_cast<float>(layer));
      const repliq::Array matrix = repliq::Array::borrow(values).reshape({width, width});
      change.set("layers." + std::to_string(layer) + ".weight", matrix);
      change.set("layers." + std::to_string(layer) + ".bias", matrix.select(1, 0));
    }
    change.set_metadata("format", "pt");
    change.commit();  // Not collective: other ranks see nothing yet.
  }

  const repliq::SyncReport report = weights.sync();  // Now they see all of it.
  repliq::save_all(weights, argc > 1 ? argv[1] : "model.safetensors");
  if (context.rank() == 0) {
    std::cout << "version " << report.version << ": " << report.arrays << " arrays, "
              << repliq::format_size(report.bytes) << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
