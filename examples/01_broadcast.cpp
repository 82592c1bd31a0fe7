// One array, on every device of every rank:  mpirun -np 2 build/bin/example_01_broadcast

#include <iostream>
#include <vector>

#include <repliq/repliq.hpp>

int main() try {
  repliq::Context context;
  repliq::DeviceLocalArray bias(context, "bias");

  // Only the root needs to know the values, or even their shape.
  std::vector<float> values;
  if (context.rank() == 0) values = {1, 2, 3};
  bias.broadcast(context.rank() == 0 ? repliq::Array::borrow(values) : repliq::Array());

  for (const repliq::Device device : context.devices()) {
    const repliq::Array replica = bias.get(device);
    const repliq::Array on_host = context.memory().clone(replica, repliq::Device{});
    std::cout << "rank " << context.rank() << ", " << to_string(device) << ": "
              << on_host.values<float>().back() << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
