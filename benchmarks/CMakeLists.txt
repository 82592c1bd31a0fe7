add_library(bench_support STATIC harness.cpp model.cpp)
target_link_libraries(bench_support PUBLIC repliq fmt::fmt)

add_executable(bench_broadcast broadcast.cpp)
target_link_libraries(bench_broadcast PRIVATE bench_support)

if(REPLIQ_HAS_NCCL)
  add_executable(bench_gpu_broadcast gpu_broadcast.cpp)
  target_link_libraries(bench_gpu_broadcast PRIVATE bench_support CUDA::cudart NCCL::nccl)
endif()
