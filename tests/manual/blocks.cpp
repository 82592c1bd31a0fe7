// The manual's C++, among the names that it takes for granted. It is compiled, and not run.

#include <spdlog/spdlog.h>

#include <repliq/repliq.hpp>

namespace manual {

using namespace std::chrono_literals;
using repliq::Array;
using repliq::WorkingCopy;

struct Batch {
  std::int64_t size;
};
struct Layer {
  std::string name;
  void backward(repliq::Stream stream);
};

extern repliq::Context context;
extern repliq::MemoryManager& memory;
extern repliq::Device device;
extern repliq::Stream stream;
extern Array new_wte, new_wpe, row, rows, cube, loss;
extern WorkingCopy gradients, state;
extern Batch batch;
extern std::vector<Batch> batches;
extern std::vector<Layer> layers;
extern std::uint64_t last;
extern std::size_t bytes;
extern int steps;

std::vector<Layer> last_to_first(const std::vector<Layer>& all);
int step_in(const WorkingCopy& copy);
void serve(const Array& array);
void backward(WorkingCopy& params, WorkingCopy& slopes, const Batch& samples);
void update(WorkingCopy& params, WorkingCopy& slopes);
void launch_kernel(std::int64_t blocks, const void* values, const void* offsets, repliq::Stream on);

// clang-format off
void readme() {
#include <README_1.inc>
}
void logger() {
#include <clusters_1.inc>
}
void following() {
#include <following_1.inc>
}
void lazy() {
#include <lazy_1.inc>
}
void allocators() {
#include <memory_1.inc>
}
void sub_tensors() {
#include <memory_2.inc>
}
void shards() {
#include <shards_1.inc>
}
void surviving() {
#include <surviving_1.inc>
}
void training() {
#include <training_1.inc>
}
void overlap() {
#include <training_2.inc>
}
void multicast(const WorkingCopy& params) {
#include <training_3.inc>
}
void workspaces() {
#include <workspaces_1.inc>
}
// clang-format on

}  // namespace manual
