add_library(bench_harness STATIC harness.cpp)
target_link_libraries(bench_harness PUBLIC MPI::MPI_CXX fmt::fmt)
target_include_directories(bench_harness PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(bench_harness SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})

add_library(bench_support STATIC model.cpp)
target_link_libraries(bench_support PUBLIC bench_harness repliq)

add_executable(bench_broadcast broadcast.cpp)
target_link_libraries(bench_broadcast PRIVATE bench_support)

add_executable(bench_cold cold.cpp)
target_link_libraries(bench_cold PRIVATE bench_support)

add_executable(bench_striped striped.cpp)
target_link_libraries(bench_striped PRIVATE bench_support)

add_executable(bench_scaling scaling.cpp)
target_link_libraries(bench_scaling PRIVATE bench_support)

add_executable(bench_memory memory.cpp)
target_link_libraries(bench_memory PRIVATE bench_support ${CMAKE_DL_LIBS})

add_executable(bench_lazy lazy.cpp)
target_link_libraries(bench_lazy PRIVATE bench_support)

add_executable(bench_steps steps.cpp)
target_include_directories(bench_steps SYSTEM PRIVATE ${ZSTD_INCLUDE_DIR})
target_link_libraries(bench_steps PRIVATE bench_support ${ZSTD_LIBRARY})

add_executable(bench_follow follow.cpp)
target_link_libraries(bench_follow PRIVATE bench_support)

add_executable(bench_average average.cpp)
target_link_libraries(bench_average PRIVATE bench_support)

add_executable(bench_tcp tcp.cpp)
target_link_libraries(bench_tcp PRIVATE bench_support)

add_executable(bench_traces traces.cpp)
target_link_libraries(bench_traces PRIVATE bench_harness repliq_objects)

add_executable(bench_tracing tracing.cpp)
target_link_libraries(bench_tracing PRIVATE bench_harness repliq_objects)

if(REPLIQ_HAS_CUDA)
  add_executable(bench_gpu_steps gpu_steps.cpp)
  target_link_libraries(bench_gpu_steps PRIVATE bench_harness repliq_objects)

  add_executable(bench_gpu_memory gpu_memory.cpp)
  target_link_libraries(bench_gpu_memory PRIVATE bench_support CUDA::cudart)
  # From CUDA 13 on, CUB lies in a folder of its own.
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl_folders)
  target_include_directories(bench_gpu_memory SYSTEM PRIVATE ${cccl_folders})
endif()

if(REPLIQ_HAS_NCCL)
  add_executable(bench_gpu_transfers gpu_transfers.cpp)
  target_link_libraries(bench_gpu_transfers PRIVATE bench_support CUDA::cudart NCCL::nccl)
endif()
