# The kernels' bodies run here. Under a sanitizer, optimising takes longer than it saves.
add_compile_options($<$<CONFIG:Release>:-O1>)

# These have the real libraries' names and symbol versions, and lie apart from everything else.
add_library(sim_cudart SHARED cuda_devices.cpp cuda_driver.cpp cuda_kernels.cpp cuda_memory.cpp
  cuda_streams.cpp cuda_virtual_memory.cpp machine.cpp memory.cpp scheduler.cpp)
target_include_directories(sim_cudart PUBLIC .. ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(sim_cudart SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(sim_cudart PRIVATE step_kernels Threads::Threads)
target_link_options(sim_cudart PRIVATE LINKER:--default-symver)
set_target_properties(sim_cudart PROPERTIES OUTPUT_NAME cudart
  SOVERSION ${CUDAToolkit_VERSION_MAJOR} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)

add_library(sim_nccl SHARED fabric.cpp nccl.cpp)
target_include_directories(sim_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(sim_nccl PRIVATE sim_cudart)
set_target_properties(sim_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)
