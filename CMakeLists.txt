cmake_minimum_required(VERSION 3.25)
project(repliq VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "A replica store for jobs that span many GPUs")

set(REPLIQ_CUDA AUTO CACHE STRING "Build the CUDA backend: AUTO, ON or OFF")
set(REPLIQ_NCCL AUTO CACHE STRING "Build the NCCL transport: AUTO, ON or OFF")
option(REPLIQ_WERROR "Treat warnings as errors" OFF)
option(REPLIQ_FUZZERS "Build the fuzzers, as the fuzz preset does" OFF)
option(REPLIQ_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
# So that a built tree still runs after it is copied to a machine with a GPU.
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(GNUInstallDirs)
include(Dependencies)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 gives this warning for "text" + std::string (its bug 105329).
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>")
endif()
set(CMAKE_COMPILE_WARNING_AS_ERROR ${REPLIQ_WERROR})

add_subdirectory(src)
include(Install)

if(REPLIQ_TESTS)
  enable_testing()
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
  add_subdirectory(tests)
elseif(REPLIQ_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
