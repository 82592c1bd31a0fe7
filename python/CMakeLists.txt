find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# The library's objects are linked in, so that the package is one file and can reach their insides.
nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  src/arrays.cpp
  src/context.cpp
  src/dlpack_export.cpp
  src/dlpack_import.cpp
  src/errors.cpp
  src/module.cpp
  src/store.cpp
  src/working_copy.cpp
  src/workspaces.cpp
)
target_link_libraries(_core PRIVATE repliq_objects)
target_compile_definitions(_core PRIVATE REPLIQ_VERSION="${PROJECT_VERSION}")
target_link_options(_core PRIVATE LINKER:-Bsymbolic-functions)

# A process can have one NCCL and one CUDA runtime. Where PyTorch has brought its own, it needs
# those, whichever of the two packages is imported first.
set(pip_libraries nvidia/nccl/lib nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib nvidia/cuda_runtime/lib)
list(TRANSFORM pip_libraries PREPEND "$ORIGIN/../" OUTPUT_VARIABLE installed_path)
list(TRANSFORM pip_libraries PREPEND "${Python_SITELIB}/" OUTPUT_VARIABLE build_path)

# The build tree has the whole package too, for PYTHONPATH.
set(package ${CMAKE_CURRENT_BINARY_DIR}/repliq)
set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package} UNITY_BUILD_BATCH_SIZE 0
  LINKER_LANGUAGE CXX BUILD_RPATH "${build_path}" INSTALL_RPATH "${installed_path}"
  INSTALL_RPATH_USE_LINK_PATH ON)
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/repliq repliq/*.py repliq/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(file IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/repliq/${file} ${package}/${file} SYMBOLIC)
endforeach()
nanobind_add_stub(_core_stub MODULE _core OUTPUT ${package}/_core.pyi PYTHON_PATH ${package}
                  DEPENDS _core)

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION repliq COMPONENT python)
  install(FILES ${package}/_core.pyi DESTINATION repliq COMPONENT python)
endif()
