find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

set(sources
  src/arrays.cpp
  src/context.cpp
  src/dlpack_export.cpp
  src/dlpack_import.cpp
  src/errors.cpp
  src/following.cpp
  src/module.cpp
  src/store.cpp
  src/working_copy.cpp
  src/workspaces.cpp
)

# The library's objects are linked in, so that the extension is one file.
function(add_extension name folder)
  nanobind_add_module(${name} NB_SUPPRESS_WARNINGS ${ARGN} ${sources})
  target_link_libraries(${name} PRIVATE repliq_objects)
  target_include_directories(${name} SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/third_party)
  target_compile_definitions(${name} PRIVATE REPLIQ_VERSION="${PROJECT_VERSION}")
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic-functions)
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${folder}
    UNITY_BUILD_BATCH_SIZE 0 LINKER_LANGUAGE CXX)
endfunction()

# The build tree has the whole package too, for PYTHONPATH.
set(package ${CMAKE_CURRENT_BINARY_DIR}/repliq)
add_extension(_core ${package})

if(REPLIQ_TESTS)
  # For launch/gpu-pack.sh: it loads in any version of Python that has the package nanobind-backend.
  add_extension(portable_core ${CMAKE_CURRENT_BINARY_DIR}/portable BACKEND_MODULE nanobind_backend)
  set_target_properties(portable_core PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
endif()

# A process can have one NCCL and one CUDA runtime. Where PyTorch has brought its own, it needs
# those, whichever of the two packages is imported first.
set(pip_libraries nvidia/nccl/lib nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib nvidia/cuda_runtime/lib)
list(TRANSFORM pip_libraries PREPEND "$ORIGIN/../" OUTPUT_VARIABLE installed_path)
list(TRANSFORM pip_libraries PREPEND "${Python_SITELIB}/" OUTPUT_VARIABLE build_path)

set_target_properties(_core PROPERTIES BUILD_RPATH "${build_path}" INSTALL_RPATH "${installed_path}"
  INSTALL_RPATH_USE_LINK_PATH ON)

file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/repliq repliq/*.py repliq/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(file IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/repliq/${file} ${package}/${file} SYMBOLIC)
endforeach()
nanobind_add_stub(_core_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package}
                  DEPENDS _core)

if(REPLIQ_WHEEL OR REPLIQ_TESTS)
  add_library(absent_mpi OBJECT ${PROJECT_SOURCE_DIR}/src/net/no_mpi.cpp)
  target_link_libraries(absent_mpi PRIVATE repliq_objects)
  set_target_properties(absent_mpi PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD OFF)
endif()

if(REPLIQ_WHEEL)
  add_subdirectory(wheel)
elseif(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION repliq COMPONENT python)
endif()
if(SKBUILD)
  install(FILES ${package}/_core.pyi DESTINATION repliq COMPONENT python)
endif()
