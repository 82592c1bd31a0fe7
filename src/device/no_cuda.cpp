#include "core/fail.hpp"
#include "device/gpu_survey.hpp"
#include "device/gpus.hpp"
#include "device/profiler.hpp"

namespace repliq::detail {

VisibleGpus find_gpus() { return {{}, "repliq was built without the CUDA Toolkit"}; }

GpuSurvey survey_gpus() { return {.absence = find_gpus().absence}; }

std::shared_ptr<Backend> make_cuda_backend(const std::vector<int>& /*ordinals*/) {
  fail(ErrorCode::device, "{}", find_gpus().absence);
}

std::uint64_t begin_profiler_range(std::string_view /*name*/) noexcept { return 0; }
void end_profiler_range(std::uint64_t /*range*/) noexcept {}

}  // namespace repliq::detail
