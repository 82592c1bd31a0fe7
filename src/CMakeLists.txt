# The library's objects, which the tests of its insides also link.
add_library(repliq_objects OBJECT
  core/abandon.cpp
  core/array.cpp
  core/byte_layout.cpp
  core/cgroups.cpp
  core/counters.cpp
  core/device.cpp
  core/dtype.cpp
  core/fail.cpp
  core/forks.cpp
  core/log.cpp
  core/settings.cpp
  core/shape.cpp
  core/sub_tensor.cpp
  core/units.cpp
  device/backend.cpp
  device/event.cpp
  device/host/delta.cpp
  device/host/host_backend.cpp
  device/host/pages.cpp
  device/host/shared_mapping.cpp
  device/host/strided.cpp
  device/host/vector_kernels.cpp
  memory/allocator.cpp
  memory/array_copy.cpp
  memory/block.cpp
  memory/caching_allocator.cpp
  memory/digests.cpp
  memory/elementwise.cpp
  memory/forked_children.cpp
  memory/heap.cpp
  memory/memory_manager.cpp
  memory/new_array.cpp
  memory/parallel_copy.cpp
  memory/pools.cpp
  memory/reclaim_schedule.cpp
  memory/shared_arena.cpp
  memory/staging.cpp
  memory/storage.cpp
  memory/stream_order.cpp
  memory/sub_tensor_cache.cpp
  memory/workspace/backing_file.cpp
  memory/workspace/config.cpp
  memory/workspace/moves.cpp
  memory/workspace/region.cpp
  memory/workspace/registry.cpp
  memory/workspace/thread_workspaces.cpp
  memory/workspace/workspace.cpp
  memory/workspace/workspace_state.cpp
  memory/workspace/workspaces.cpp
  comm/arena_exchange.cpp
  comm/call.cpp
  comm/channel.cpp
  comm/deadline.cpp
  comm/descriptor_socket.cpp
  comm/job.cpp
  comm/mailbox.cpp
  comm/mpi_library.cpp
  comm/mpi_transport.cpp
  comm/notices.cpp
  comm/progress_thread.cpp
  comm/timeline.cpp
  comm/topology.cpp
  comm/trace.cpp
  comm/vigil.cpp
  store/broadcast.cpp
  store/catalog.cpp
  store/compactor.cpp
  store/context.cpp
  store/delivery.cpp
  store/delta/coder.cpp
  store/delta/patches.cpp
  store/device_choice.cpp
  store/device_local_array.cpp
  store/draft.cpp
  store/feeder.cpp
  store/immediate_store.cpp
  store/lazy/courier.cpp
  store/lazy/fetcher.cpp
  store/lazy/history.cpp
  store/lazy/lazy_store.cpp
  store/lazy/link_replies.cpp
  store/lazy/link_requests.cpp
  store/lazy/protocol.cpp
  store/lazy/residency.cpp
  store/lazy/server.cpp
  store/lazy/server_paths.cpp
  store/manifest.cpp
  store/pack.cpp
  store/packer.cpp
  store/replica_digests.cpp
  store/runtime.cpp
  store/snapshot.cpp
  store/store.cpp
  store/store_state.cpp
  store/transaction.cpp
  store/verify.cpp
  store/working/average.cpp
  store/working/buckets.cpp
  store/working/drift.cpp
  store/working/exchange.cpp
  store/working/gpu_reducer.cpp
  store/working/host_reducer.cpp
  store/working/overlaps.cpp
  store/working/party.cpp
  store/working/reductions.cpp
  store/working/staging.cpp
  store/working/state.cpp
  store/working/terms.cpp
  store/working/weighted_sum.cpp
  store/working/working_copy.cpp
  io/checkpoint_reader.cpp
  io/checkpoint_writer.cpp
  io/file.cpp
  io/header_reader.cpp
  io/header_writer.cpp
  io/layout.cpp
  io/load.cpp
  io/permissions.cpp
  io/save.cpp
  io/save_lock.cpp
  io/shard_index.cpp
  io/staged_file.cpp
)
target_include_directories(repliq_objects PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_include_directories(repliq_objects SYSTEM PUBLIC ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(repliq_objects
  PUBLIC MPI::MPI_CXX Threads::Threads fmt::fmt PRIVATE spdlog::spdlog hwy::hwy)
set_target_properties(repliq_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# Calls within the library, and to the C library, skip the linker's stubs.
target_compile_options(repliq_objects PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-plt;-fno-semantic-interposition>")

# Otherwise a choice between two floats is a branch, and the loop around it stays scalar.
set_source_files_properties(device/host/vector_kernels.cpp PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

if(REPLIQ_HAS_CUDA)
  target_sources(repliq_objects PRIVATE
    device/cuda/cuda_backend.cpp
    device/cuda/delta.cpp
    device/cuda/driver.cpp
    device/cuda/export.cpp
    device/cuda/find_gpus.cpp
    device/cuda/kernels.cpp
    device/cuda/kernels.cu
    device/cuda/profiler.cpp
    device/cuda/runtime.cpp
    device/cuda/upstreams.cpp
  )
  target_link_libraries(repliq_objects PRIVATE CUDA::cudart ${CMAKE_DL_LIBS})
else()
  target_sources(repliq_objects PRIVATE device/no_cuda.cpp)
endif()

if(REPLIQ_HAS_NCCL)
  target_sources(repliq_objects PRIVATE
    comm/nccl/broadcast.cpp
    comm/nccl/clique.cpp
    comm/nccl/nccl_transport.cpp
  )
  target_link_libraries(repliq_objects PRIVATE NCCL::nccl)
else()
  target_sources(repliq_objects PRIVATE comm/no_nccl.cpp)
endif()

# In a unity build, each top folder is one unit, but for three large subfolders.
# Highway needs its file to itself.
get_target_property(sources repliq_objects SOURCES)
list(REMOVE_ITEM sources device/host/vector_kernels.cpp device/cuda/kernels.cu)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^[a-z]+/(lazy|working|workspace)?" folder ${source})
  string(REPLACE / "" folder ${folder})
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
set_target_properties(repliq_objects PROPERTIES UNITY_BUILD_MODE GROUP)

add_library(repliq SHARED)
add_library(repliq::repliq ALIAS repliq)
target_link_libraries(repliq PUBLIC MPI::MPI_CXX PRIVATE repliq_objects)
target_include_directories(repliq INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(repliq INTERFACE cxx_std_20)
target_link_options(repliq PRIVATE LINKER:-Bsymbolic-functions
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(repliq PROPERTIES VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINKER_LANGUAGE CXX)

add_executable(repliq_cli
  cli/doctor/doctor.cpp
  cli/doctor/problems.cpp
  cli/doctor/report.cpp
  cli/doctor/survey.cpp
  cli/doctor/trials.cpp
  cli/inspect.cpp
  cli/job.cpp
  cli/lazy.cpp
  cli/main.cpp
  cli/output.cpp
  cli/progress_bar.cpp
  cli/replicate.cpp
)
target_include_directories(repliq_cli PRIVATE .)
target_include_directories(repliq_cli SYSTEM PRIVATE ${RAPIDJSON_INCLUDE_DIR})
target_compile_definitions(repliq_cli PRIVATE REPLIQ_VERSION="${PROJECT_VERSION}")
target_link_libraries(repliq_cli PRIVATE repliq CLI11::CLI11 fmt::fmt)
set_target_properties(repliq_cli PROPERTIES OUTPUT_NAME repliq UNITY_BUILD_BATCH_SIZE 0)
