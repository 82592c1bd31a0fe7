# The library's objects, which the tests of its insides also link.
add_library(repliq_objects OBJECT
  core/abandon.cpp
  core/array.cpp
  core/boxes.cpp
  core/byte_layout.cpp
  core/cgroups.cpp
  core/counters.cpp
  core/device.cpp
  core/dtype.cpp
  core/fail.cpp
  core/forks.cpp
  core/launch.cpp
  core/log.cpp
  core/settings.cpp
  core/shape.cpp
  core/sub_tensor.cpp
  core/thread_pool.cpp
  core/units.cpp
  device/backend.cpp
  device/event.cpp
  device/host/host_backend.cpp
  device/host/pages.cpp
  device/host/shared_mapping.cpp
  device/host/steps.cpp
  device/host/strided.cpp
  device/host/vector_kernels.cpp
  memory/allocator.cpp
  memory/array_copy.cpp
  memory/batch_copy.cpp
  memory/block.cpp
  memory/block_locks.cpp
  memory/caching_allocator.cpp
  memory/cast.cpp
  memory/digests.cpp
  memory/elementwise.cpp
  memory/forked_children.cpp
  memory/heap.cpp
  memory/lingering.cpp
  memory/memory_manager.cpp
  memory/new_array.cpp
  memory/page_pins.cpp
  memory/parallel_copy.cpp
  memory/pools.cpp
  memory/reclaim_schedule.cpp
  memory/shared_arena.cpp
  memory/staging.cpp
  memory/storage.cpp
  memory/stream_order.cpp
  memory/sub_tensor_cache.cpp
  memory/tile_table.cpp
  memory/workspace/backing_file.cpp
  memory/workspace/config.cpp
  memory/workspace/moves.cpp
  memory/workspace/region.cpp
  memory/workspace/registry.cpp
  memory/workspace/thread_workspaces.cpp
  memory/workspace/workspace.cpp
  memory/workspace/workspace_state.cpp
  memory/workspace/workspaces.cpp
  telemetry/trace.cpp
  codec/chunk.cpp
  codec/coders.cpp
  codec/link_choice.cpp
  codec/planes.cpp
  net/deadline.cpp
  net/descriptor_socket.cpp
  net/mailbox.cpp
  net/membership/agreement.cpp
  net/membership/fork_fence.cpp
  net/membership/heartbeat.cpp
  net/mpi/endpoint.cpp
  net/mpi/library.cpp
  net/open_endpoint.cpp
  net/progress_thread.cpp
  net/tcp/address.cpp
  net/tcp/connection.cpp
  net/tcp/door.cpp
  net/tcp/endpoint.cpp
  net/tcp/handshake.cpp
  net/tcp/heartbeat_links.cpp
  net/tcp/join.cpp
  net/tcp/link.cpp
  net/tcp/membership.cpp
  net/tcp/job_search.cpp
  net/tcp/mesh.cpp
  net/tcp/network.cpp
  net/tcp/rendezvous.cpp
  net/tcp/tls.cpp
  group/arena_exchange.cpp
  group/call.cpp
  group/collectives.cpp
  group/device_choice.cpp
  group/fabric.cpp
  group/group.cpp
  group/liveness.cpp
  group/notices.cpp
  group/quarantine.cpp
  group/relay_transport.cpp
  group/roll_call.cpp
  group/staged_nccl.cpp
  group/timeline.cpp
  group/topology.cpp
  group/watchdog.cpp
  model/catalog.cpp
  model/commit_digests.cpp
  model/compactor.cpp
  model/draft.cpp
  model/intake.cpp
  model/manifest.cpp
  model/manifest_reader.cpp
  model/pack.cpp
  model/packer.cpp
  model/shard_plan.cpp
  model/source_reader.cpp
  replication/bases.cpp
  replication/broadcast.cpp
  replication/digest_vote.cpp
  replication/fetch/departures.cpp
  replication/fetch/digest_exchange.cpp
  replication/fetch/fetcher.cpp
  replication/fetch/queue_replies.cpp
  replication/fetch/queue_requests.cpp
  replication/fetch/server.cpp
  replication/fetch/server_paths.cpp
  replication/follow/follower_service.cpp
  replication/follow/mesh_service.cpp
  replication/follow/publisher.cpp
  replication/follow/shard_servers.cpp
  replication/follow/status.cpp
  replication/group_service.cpp
  replication/log/audience.cpp
  replication/log/history.cpp
  replication/log/history_followers.cpp
  replication/log/version_log.cpp
  replication/messages.cpp
  replication/portions.cpp
  replication/push/coding.cpp
  replication/push/push.cpp
  replication/push/stripes.cpp
  replication/push/update.cpp
  replication/rejoin.cpp
  replication/store_roster.cpp
  replication/replicator.cpp
  replication/residency.cpp
  replication/service.cpp
  replication/shard_commit.cpp
  replication/store_state.cpp
  replication/verify.cpp
  working/buckets.cpp
  working/lent_broadcast.cpp
  working/overlaps.cpp
  working/pending_pull.cpp
  working/state.cpp
  reduce/drift.cpp
  reduce/exchange.cpp
  reduce/gpu_reducer.cpp
  reduce/host_multicaster.cpp
  reduce/host_reducer.cpp
  reduce/inputs.cpp
  reduce/multicast.cpp
  reduce/plan.cpp
  reduce/reductions.cpp
  reduce/weighted_sum.cpp
  api/adopt.cpp
  api/average.cpp
  api/context.cpp
  api/context_state.cpp
  api/device_local_array.cpp
  api/export.cpp
  api/follow.cpp
  api/snapshot.cpp
  api/store.cpp
  api/survival.cpp
  api/transaction.cpp
  api/working_copy.cpp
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
  io/shared_files.cpp
  io/staged_file.cpp
  io/status_report.cpp
)
target_include_directories(repliq_objects PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_include_directories(repliq_objects SYSTEM PUBLIC ${RAPIDJSON_INCLUDE_DIR})
target_link_libraries(repliq_objects
  PUBLIC MPI::MPI_CXX Threads::Threads fmt::fmt PRIVATE spdlog::spdlog hwy::hwy OpenSSL::SSL ${ZSTD_LIBRARY})
set_target_properties(repliq_objects PROPERTIES POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
foreach(schema net/membership/membership net/tcp/handshake model/manifest replication/messages replication/follow/status)
  cmake_path(GET schema FILENAME name)
  add_custom_command(OUTPUT ${generated}/${name}_generated.h DEPENDS ${schema}.fbs model/manifest.fbs
    COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api -I ${CMAKE_CURRENT_SOURCE_DIR} -o ${generated}
            ${CMAKE_CURRENT_SOURCE_DIR}/${schema}.fbs)
  target_sources(repliq_objects PRIVATE ${generated}/${name}_generated.h)
endforeach()
target_include_directories(repliq_objects SYSTEM PUBLIC ${generated} ${FLATBUFFERS_INCLUDE_DIR}
                                                 PRIVATE ${ASIO_INCLUDE_DIR} ${ZSTD_INCLUDE_DIR})
# Asio 1.22 does not know that Clang has the standard's coroutines.
target_compile_definitions(repliq_objects PRIVATE ASIO_HAS_CO_AWAIT ASIO_HAS_STD_COROUTINE)

# Calls within the library, and to the C library, skip the linker's stubs.
target_compile_options(repliq_objects PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-plt;-fno-semantic-interposition>")

# Otherwise a choice between two floats is a branch, and the loop around it stays scalar. Under the
# sanitizers, Highway without inlining would take most of the tests' time.
set_source_files_properties(device/host/steps.cpp device/host/vector_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-trapping-math;$<$<CONFIG:None>:-O1>")

if(REPLIQ_HAS_CUDA)
  target_sources(repliq_objects PRIVATE
    device/cuda/cuda_backend.cpp
    device/cuda/driver.cpp
    device/cuda/events.cpp
    device/cuda/export.cpp
    device/cuda/find_gpus.cpp
    device/cuda/kernels.cpp
    device/cuda/kernels.cu
    device/cuda/profiler.cpp
    device/cuda/runtime.cpp
    device/cuda/steps.cpp
    device/cuda/upstreams.cpp
  )
  target_link_libraries(repliq_objects PRIVATE CUDA::cudart ${CMAKE_DL_LIBS})
else()
  target_sources(repliq_objects PRIVATE device/no_cuda.cpp)
endif()

if(REPLIQ_HAS_NCCL)
  target_sources(repliq_objects PRIVATE
    group/nccl/broadcast.cpp
    group/nccl/clique.cpp
    group/nccl/nccl_transport.cpp
    group/nccl/stall_guard.cpp
    group/nccl/teardown.cpp
  )
  target_link_libraries(repliq_objects PRIVATE NCCL::nccl)
else()
  target_sources(repliq_objects PRIVATE group/no_nccl.cpp)
endif()

# In a unity build, each top folder is one unit, but for large subfolders and small neighbours.
# Highway needs its files to themselves, and the wheel needs apart what it may leave out.
set(subfolders "fetch|follow|tcp|workspace")
if(REPLIQ_WHEEL)
  string(APPEND subfolders "|cuda|nccl|mpi")
endif()
get_target_property(sources repliq_objects SOURCES)
list(FILTER sources INCLUDE REGEX "^[a-z]+/")
list(REMOVE_ITEM sources device/host/steps.cpp device/host/vector_kernels.cpp device/cuda/kernels.cu)
foreach(source IN LISTS sources)
  string(REGEX MATCH "^[a-z]+/(${subfolders})?" folder ${source})
  string(REPLACE / "" folder ${folder})
  string(REGEX REPLACE "^(telemetry|codec|working)$" "model" folder ${folder})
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
  cli/follow/checkpoint_watch.cpp
  cli/follow/fetch.cpp
  cli/follow/serve.cpp
  cli/follow/status.cpp
  cli/follow/stop.cpp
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
