foreach(example 01_broadcast 02_checkpoint 03_workspaces 04_lazy)
  add_executable(example_${example} ${example}.cpp)
  target_link_libraries(example_${example} PRIVATE repliq::repliq)
endforeach()

find_package(ZLIB REQUIRED)
find_library(OPENBLAS_LIBRARY openblas REQUIRED)
find_path(CBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas REQUIRED)
add_executable(example_05_training 05_training/train.cpp)
target_include_directories(example_05_training SYSTEM PRIVATE ${CBLAS_INCLUDE_DIR})
target_link_libraries(example_05_training
  PRIVATE repliq::repliq CLI11::CLI11 fmt::fmt ZLIB::ZLIB ${OPENBLAS_LIBRARY})

if(REPLIQ_HAS_CUDA)
  # Apart, since CMake before 3.25.2 cannot pass repliq's C++20 on to CUDA.
  add_library(example_kernels OBJECT 06_cuda/kernels.cu)
  add_executable(example_06_cuda 06_cuda/main.cpp)
  target_link_libraries(example_06_cuda PRIVATE example_kernels repliq::repliq CUDA::cudart)
endif()
