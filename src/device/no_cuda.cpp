#include "core/fail.hpp"
#include "device/gpus.hpp"

namespace repliq::detail {

VisibleGpus find_gpus() { return {{}, "repliq was built without the CUDA Toolkit"}; }

std::shared_ptr<Backend> make_cuda_backend(const std::vector<int>& /*ordinals*/) {
  fail(ErrorCode::device, "{}", find_gpus().absence);
}

}  // namespace repliq::detail
