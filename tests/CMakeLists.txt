find_package(GTest REQUIRED)
# The tests spend their time in the library, so this saves on compiling and costs nothing.
add_compile_options(-O0)
# GoogleTest's macros end in an else of their own.
add_compile_options(-Wno-dangling-else)
include_directories(.)
set(launch ${PROJECT_SOURCE_DIR}/launch)
set(on_request ${CMAKE_CURRENT_SOURCE_DIR}/support/on-request.sh)

add_library(step_kernels OBJECT sim/step_kernels.cpp)
target_include_directories(step_kernels PRIVATE . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_options(step_kernels PRIVATE -O1)
set_target_properties(step_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_executable(unit_tests unit/allocator_test.cpp unit/array_test.cpp unit/catalog_test.cpp
  unit/host_limits_test.cpp unit/codec_test.cpp unit/combination_test.cpp unit/elements_test.cpp
  unit/host_kernels_test.cpp unit/link_choice_test.cpp
  unit/descriptor_socket_test.cpp unit/manifest_test.cpp unit/messages_test.cpp unit/read_race_test.cpp
  unit/settings_test.cpp unit/tcp_test.cpp
  unit/thread_pool_test.cpp unit/topology_test.cpp)
# Files and fetches each have a type called Path.
set_source_files_properties(unit/read_race_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(unit_tests PRIVATE repliq_objects step_kernels hwy::hwy GTest::gmock GTest::gtest_main)
add_test(NAME unit COMMAND unit_tests)
set_tests_properties(unit PROPERTIES TIMEOUT 120)

add_library(job_support STATIC support/job.cpp)
target_sources(job_support INTERFACE support/mpi_polling.cpp)
target_link_libraries(job_support PUBLIC repliq GTest::gmock GTest::gtest)
# UBSan checks the library. On these tests' own code it would add half to the time to compile.
target_compile_options(job_support PUBLIC -fno-sanitize=undefined)

add_executable(job_tests job/broadcast_test.cpp job/checkpoint_test.cpp job/context_test.cpp
  job/device_local_test.cpp job/errors_test.cpp job/huge_test.cpp job/store_test.cpp
  job/holdings_test.cpp job/observing_test.cpp job/saving_over_test.cpp job/striped_load_test.cpp job/warm_loop_test.cpp)
target_link_libraries(job_tests PRIVATE job_support)

# These count an allocator's bytes, so on GPUs they run without NCCL's trial at start-up.
add_executable(memory_tests memory/allocator_test.cpp memory/arrays_test.cpp memory/roles_test.cpp
  memory/sub_tensors_test.cpp memory/threads_test.cpp memory/workspace_policies_test.cpp
  memory/workspace_scopes_test.cpp)
target_link_libraries(memory_tests PRIVATE job_support)

add_executable(lazy_tests lazy/deltas_test.cpp lazy/faults_test.cpp lazy/reads_test.cpp
  lazy/repair_test.cpp lazy/snapshots_test.cpp)
target_link_libraries(lazy_tests PRIVATE job_support)

add_executable(shard_tests shards/commits_test.cpp shards/layouts_test.cpp shards/slices_test.cpp)
target_link_libraries(shard_tests PRIVATE job_support)

add_executable(training_tests training/arithmetic_test.cpp training/average_test.cpp training/faults_test.cpp
  training/broadcast_test.cpp training/lent_broadcast_test.cpp training/messages_test.cpp
  training/multicast_test.cpp training/working_copy_test.cpp support/heap.cpp)
target_link_libraries(training_tests PRIVATE job_support)

add_executable(regroup_tests survive/regroup_test.cpp)
target_link_libraries(regroup_tests PRIVATE job_support)
add_executable(surviving_trainer survive/trainer.cpp)
target_link_libraries(surviving_trainer PRIVATE repliq)
target_compile_options(surviving_trainer PRIVATE -O1)

# Its rogue clients speak the protocol through the library's insides.
add_executable(follow_tests follow/following_test.cpp follow/limits_test.cpp follow/relays_test.cpp
  follow/restarts_test.cpp follow/rogues_test.cpp $<TARGET_OBJECTS:job_support>)
target_link_libraries(follow_tests PRIVATE repliq_objects GTest::gmock GTest::gtest)
target_compile_options(follow_tests PRIVATE -fno-sanitize=undefined)
add_dependencies(follow_tests job_support)

add_executable(protocol_tests protocol/follower_world.cpp protocol/followers_test.cpp protocol/membership_test.cpp
  protocol/protocol_test.cpp protocol/world.cpp)
target_link_libraries(protocol_tests PRIVATE repliq_objects GTest::gtest_main)
target_compile_options(protocol_tests PRIVATE -O1)
add_test(NAME protocol COMMAND protocol_tests)
set_tests_properties(protocol PROPERTIES TIMEOUT 120)

add_subdirectory(fuzz)
add_subdirectory(manual)

foreach(program exits soak victim)
  add_executable(${program} programs/${program}.cpp)
  target_link_libraries(${program} PRIVATE repliq fmt::fmt)
endforeach()

# Runs PROGRAM (job_tests) under mpirun on RANKS ranks, on each of HOSTS virtual hosts if given.
# USES names the transports that a broadcast must report. A name that starts with "sim" gets the
# simulator. With "tcp" in its name, its contexts talk over TCP. ON_REQUEST is for slow layouts that
# differ little from another.
function(add_job_test name)
  cmake_parse_arguments(PARSE_ARGV 1 job ON_REQUEST "PROGRAM;RANKS;HOSTS;DEVICES;USES;FILTER;ARGUMENTS"
                        ENVIRONMENT)
  if(NOT job_PROGRAM)
    set(job_PROGRAM job_tests)
  endif()
  if(NOT job_FILTER)
    set(job_FILTER "-Huge*")
  endif()
  if(job_HOSTS)
    set(launcher ${launch}/virtual-hosts.sh ${job_HOSTS} ${job_RANKS})
  else()
    set(launcher ${launch}/local-mpirun.sh -np ${job_RANKS})
  endif()
  if(job_ON_REQUEST)
    list(PREPEND launcher ${on_request})
  endif()
  list(APPEND job_ENVIRONMENT REPLIQ_TIMEOUT=60 REPLIQ_LOG_LEVEL=error REPLIQ_DEVICES=${job_DEVICES})
  if(job_USES)
    list(APPEND job_ENVIRONMENT EXPECTED_TRANSPORTS=${job_USES})
  endif()
  if(name MATCHES tcp AND job_HOSTS)
    list(APPEND job_ENVIRONMENT TEST_OVER_TCP_AT=host1)
  elseif(name MATCHES tcp)
    list(APPEND job_ENVIRONMENT TEST_OVER_TCP_AT=127.0.0.1)
  endif()
  if(name MATCHES "^sim")
    string(SHA1 hash ${name})
    string(REGEX REPLACE "[a-f]" "" digits ${hash})
    string(SUBSTRING ${digits} 0 6 seed)
    list(APPEND job_ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/sim SIM_SEED=${seed})
  endif()
  add_test(NAME ${name} COMMAND ${launcher} env ${job_ENVIRONMENT} $<TARGET_FILE:${job_PROGRAM}>
                                ${job_ARGUMENTS} --gtest_filter=${job_FILTER} --gtest_color=no)
  set_tests_properties(${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 77)
  if(name MATCHES huge)
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK memory)
  endif()
endfunction()

# PATH is the one by which the last rank must fetch from the first.
function(add_lazy_test name path)
  cmake_parse_arguments(PARSE_ARGV 2 lazy "" "" ENVIRONMENT)
  add_job_test(${name} PROGRAM lazy_tests ${lazy_UNPARSED_ARGUMENTS}
               ENVIRONMENT EXPECTED_PATH=${path} ${lazy_ENVIRONMENT})
endfunction()

function(add_skipped_test name reason)
  add_test(NAME ${name} COMMAND sh -c "echo 'skipped: ${reason}'; exit 77")
  set_tests_properties(${name} PROPERTIES TIMEOUT 10 SKIP_RETURN_CODE 77)
endfunction()

set(no_sharing REPLIQ_SHARED_MEMORY=off)
set(plain_use Broadcasts.*:Stores.*:Checkpoints.*)
add_job_test(host.1rank RANKS 1 DEVICES host:3 USES none)
foreach(ranks 2 3)
  add_job_test(host.${ranks}ranks RANKS ${ranks} DEVICES host:2 USES "shared memory")
endforeach()
add_job_test(host.4ranks ON_REQUEST RANKS 4 DEVICES host:2 USES "shared memory")
add_job_test(host.unshared RANKS 4 DEVICES host USES MPI ENVIRONMENT ${no_sharing})
add_job_test(host.2hosts HOSTS 2 RANKS 2 DEVICES host:2 USES "MPI+shared memory")
add_job_test(host.3hosts ON_REQUEST HOSTS 3 RANKS 1 DEVICES host USES MPI)
add_job_test(host.memory PROGRAM memory_tests RANKS 1 DEVICES host:2)
add_job_test(host.direct RANKS 2 DEVICES host FILTER ${plain_use}
             ENVIRONMENT ${no_sharing} REPLIQ_ALLOCATOR=direct)
add_lazy_test(host.lazy.1rank none RANKS 1 DEVICES host:2)
add_lazy_test(host.lazy.3ranks loan RANKS 3 DEVICES host:2)
add_lazy_test(host.lazy.8ranks loan RANKS 8 DEVICES host FILTER FrozenRanks.Seven*)
add_lazy_test(host.lazy.unshared network RANKS 2 DEVICES host ENVIRONMENT ${no_sharing})
add_lazy_test(host.lazy.2hosts network HOSTS 2 RANKS 2 DEVICES host)
add_lazy_test(host.lazy.4hosts network ON_REQUEST HOSTS 4 RANKS 1 DEVICES host)
add_job_test(host.training.1rank PROGRAM training_tests RANKS 1 DEVICES host:3)
add_job_test(host.training.3ranks PROGRAM training_tests RANKS 3 DEVICES host:2)
add_job_test(host.training.unshared PROGRAM training_tests RANKS 3 DEVICES host ENVIRONMENT ${no_sharing})
add_job_test(host.training.2hosts PROGRAM training_tests HOSTS 2 RANKS 2 DEVICES host)
add_job_test(host.tcp.2hosts HOSTS 2 RANKS 2 DEVICES host USES "TCP+shared memory")
add_lazy_test(host.tcp.lazy network RANKS 3 DEVICES host ENVIRONMENT ${no_sharing})
add_job_test(host.tcp.training PROGRAM training_tests RANKS 2 DEVICES host ENVIRONMENT ${no_sharing})
add_job_test(host.follow PROGRAM follow_tests RANKS 1 DEVICES host:2)
add_job_test(host.follow.3ranks PROGRAM follow_tests RANKS 3 DEVICES host FILTER FollowingAJob.*)
add_job_test(host.shards.1rank PROGRAM shard_tests RANKS 1 DEVICES host)
add_job_test(host.shards.3ranks PROGRAM shard_tests RANKS 3 DEVICES host)
add_job_test(host.shards.2hosts PROGRAM shard_tests HOSTS 2 RANKS 2 DEVICES host)
add_job_test(host.tcp.shards PROGRAM shard_tests RANKS 2 DEVICES host ENVIRONMENT ${no_sharing})
add_job_test(host.tcp.regroup PROGRAM regroup_tests RANKS 3 DEVICES host)
add_job_test(host.tcp.regroup.2hosts PROGRAM regroup_tests HOSTS 2 RANKS 2 DEVICES host FILTER *Halfway*:*Newcomer*)
add_job_test(host.huge RANKS 2 DEVICES host FILTER Huge.*)
add_job_test(host.huge.unshared ON_REQUEST RANKS 2 DEVICES host FILTER Huge* ENVIRONMENT ${no_sharing})

if(REPLIQ_HAS_CUDA)
  add_executable(gpu_tests gpu/ordering_test.cpp gpu/reuse_test.cpp gpu/training_test.cpp)
  target_link_libraries(gpu_tests PRIVATE job_support CUDA::cudart)
  add_library(nvtx_spy MODULE programs/nvtx_spy.cpp)
  target_include_directories(nvtx_spy SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

if(REPLIQ_HAS_NCCL)
  add_subdirectory(sim)
  add_executable(sim_tests gpu/faults_test.cpp gpu/full_gpu_test.cpp gpu/simulator_test.cpp gpu/step_cost_test.cpp
    gpu/teardown_test.cpp
    gpu/strict_lent_test.cpp gpu/strict_memory_test.cpp gpu/strict_peers_test.cpp gpu/strict_shards_test.cpp gpu/strict_store_test.cpp)
  target_include_directories(sim_tests SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
  target_link_libraries(sim_tests PRIVATE job_support sim_cudart sim_nccl)

  set(staged "MPI+pinned staging")
  set(old_gpus SIM_VIRTUAL_MEMORY=0 SIM_PEER_ACCESS=0)
  add_job_test(sim.1rank ON_REQUEST RANKS 1 DEVICES cuda USES NCCL)
  add_job_test(sim.1gpu RANKS 1 DEVICES cuda:0,0 USES "peer copy")
  add_job_test(sim.2ranks RANKS 2 DEVICES auto USES NCCL)
  add_job_test(sim.3ranks.old_gpus RANKS 3 DEVICES cuda USES NCCL ENVIRONMENT ${old_gpus})
  add_job_test(sim.4ranks ON_REQUEST RANKS 4 DEVICES cuda USES NCCL)
  add_job_test(sim.shared_gpus RANKS 3 DEVICES cuda:1,0 USES "${staged}+peer copy")
  add_job_test(sim.2hosts ON_REQUEST HOSTS 2 RANKS 1 DEVICES cuda:2,2,0 USES "NCCL+peer copy")
  add_job_test(sim.2hosts.staged ON_REQUEST HOSTS 2 RANKS 2 DEVICES cuda USES ${staged}
               ENVIRONMENT SIM_GPUS=2 REPLIQ_NCCL=off)
  add_job_test(sim.huge ON_REQUEST RANKS 2 DEVICES cuda FILTER Huge.* ENVIRONMENT SIM_GPUS=2)
  add_job_test(sim.streams.1rank PROGRAM gpu_tests RANKS 1 DEVICES cuda)
  add_job_test(sim.streams.old_gpus PROGRAM gpu_tests RANKS 1 DEVICES cuda ENVIRONMENT ${old_gpus})
  add_job_test(sim.streams.2ranks PROGRAM gpu_tests RANKS 2 DEVICES cuda FILTER -Reuse.*)
  add_job_test(sim.streams.staged PROGRAM gpu_tests RANKS 2 DEVICES cuda:0,0 FILTER -Reuse.*)
  add_job_test(sim.memory PROGRAM memory_tests RANKS 1 DEVICES cuda:1,2
               ENVIRONMENT REPLIQ_NCCL=off)
  add_job_test(sim.memory.old_gpus PROGRAM memory_tests RANKS 1 DEVICES cuda:0,1
               ENVIRONMENT REPLIQ_NCCL=off ${old_gpus})
  add_job_test(sim.direct RANKS 2 DEVICES cuda FILTER ${plain_use}
               ENVIRONMENT REPLIQ_ALLOCATOR=direct)
  add_lazy_test(sim.lazy.1rank none RANKS 1 DEVICES cuda)
  add_lazy_test(sim.lazy.2ranks exported RANKS 2 DEVICES cuda)
  add_lazy_test(sim.lazy.old_gpus network RANKS 3 DEVICES cuda:0,0 ENVIRONMENT ${old_gpus})
  add_lazy_test(sim.lazy.2hosts network ON_REQUEST HOSTS 2 RANKS 2 DEVICES cuda ENVIRONMENT SIM_GPUS=2)
  add_lazy_test(sim.lazy.nccl nccl HOSTS 3 RANKS 1 DEVICES cuda:1,2 ENVIRONMENT REPLIQ_NCCL_FETCH=on)
  add_job_test(sim.training.1gpu PROGRAM training_tests RANKS 1 DEVICES cuda:0,0)
  add_job_test(sim.training.2ranks PROGRAM training_tests RANKS 2 DEVICES cuda)
  add_job_test(sim.training.3ranks ON_REQUEST PROGRAM training_tests RANKS 3 DEVICES cuda ENVIRONMENT SIM_GPUS=3)
  foreach(gpus 3 5)
    add_job_test(sim.training.${gpus}gpus PROGRAM training_tests RANKS 1 DEVICES cuda FILTER Arithmetic.*
                 ENVIRONMENT SIM_GPUS=${gpus})
  endforeach()
  add_job_test(sim.training.2hosts ON_REQUEST PROGRAM training_tests HOSTS 2 RANKS 1 DEVICES cuda:2,2,0)
  add_job_test(sim.training.staged PROGRAM training_tests RANKS 2 DEVICES cuda:1,0)
  add_job_test(sim.tcp.2ranks RANKS 2 DEVICES cuda USES NCCL ENVIRONMENT SIM_GPUS=2)
  add_lazy_test(sim.tcp.lazy nccl HOSTS 2 RANKS 1 DEVICES cuda:1 ENVIRONMENT REPLIQ_NCCL_FETCH=on)
  add_job_test(sim.tcp.training PROGRAM training_tests RANKS 2 DEVICES cuda ENVIRONMENT SIM_GPUS=2)
  add_job_test(sim.follow PROGRAM follow_tests RANKS 1 DEVICES cuda:0,1)
  add_job_test(sim.follow.2ranks PROGRAM follow_tests RANKS 2 DEVICES cuda FILTER FollowingAJob.* ENVIRONMENT SIM_GPUS=2)
  add_job_test(sim.shards.2ranks PROGRAM shard_tests RANKS 2 DEVICES cuda)
  add_job_test(sim.shards.2hosts PROGRAM shard_tests HOSTS 2 RANKS 1 DEVICES cuda:0,0 FILTER *Layouts.*)
  add_job_test(sim.order.shards PROGRAM sim_tests RANKS 1 DEVICES cuda:0,1 FILTER StrictShards.*:ShardCosts.*)
  add_job_test(sim.tcp.regroup PROGRAM regroup_tests RANKS 3 DEVICES cuda ENVIRONMENT SIM_GPUS=3)
  add_job_test(sim.tcp.teardown PROGRAM sim_tests RANKS 2 DEVICES cuda FILTER NcclTeardown.* ENVIRONMENT SIM_GPUS=2)
  add_job_test(sim.faults PROGRAM sim_tests RANKS 2 DEVICES cuda FILTER SimulatedFaults.*)
  add_job_test(sim.faults.2hosts PROGRAM sim_tests HOSTS 2 RANKS 1 DEVICES cuda:0 FILTER *.AReceive*:SlowNccl.*)
  add_job_test(sim.order.memory PROGRAM sim_tests RANKS 1 DEVICES cuda:0,1 FILTER StrictMemory.*)
  add_job_test(sim.order.stores PROGRAM sim_tests RANKS 1 DEVICES cuda:0,1
               FILTER *StrictStores.*:StrictAverages.*:StrictLaunches.*)
  add_job_test(sim.order.2ranks PROGRAM sim_tests RANKS 2 DEVICES cuda FILTER StrictPeers.*:StrictStaging.*)
  add_job_test(sim.order.2hosts PROGRAM sim_tests HOSTS 2 RANKS 1 DEVICES cuda:0,1 FILTER StrictPeers.*Fetch*)
  add_job_test(sim.order.relay PROGRAM sim_tests HOSTS 2 RANKS 2 DEVICES cuda FILTER StrictPeers.ANeighbour*)
  add_job_test(sim.order.lent PROGRAM sim_tests RANKS 2 DEVICES cuda FILTER *StrictLoans.*)
  add_job_test(sim.step_costs PROGRAM sim_tests RANKS 2 DEVICES cuda FILTER *StepCosts.* ENVIRONMENT SIM_GPUS=2)
  add_job_test(sim.full_gpu PROGRAM sim_tests RANKS 2 DEVICES cuda FILTER *FullGpus.* ENVIRONMENT SIM_GPUS=2)
  add_job_test(sim.full_gpu.2hosts PROGRAM sim_tests HOSTS 2 RANKS 2 DEVICES cuda FILTER *FullGpus.Load*
               ENVIRONMENT SIM_GPUS=2)
  add_job_test(sim.itself PROGRAM sim_tests RANKS 1 DEVICES cuda FILTER Simulator.*)
else()
  add_skipped_test(sim "the simulator needs the headers of the CUDA Toolkit and NCCL")
endif()

# What launch/sanitize.sh builds and runs.
set(threaded host.2ranks host.memory host.follow)
set(others unit host.shards.3ranks host.lazy.3ranks host.lazy.unshared host.training.3ranks host.direct)
add_custom_target(tsan_suites DEPENDS job_tests memory_tests lazy_tests training_tests follow_tests shard_tests
                                      regroup_tests)
add_custom_target(asan_suites DEPENDS tsan_suites unit_tests)
if(REPLIQ_HAS_NCCL)
  add_dependencies(tsan_suites gpu_tests sim_cudart sim_nccl)
  add_dependencies(asan_suites sim_tests)
  list(APPEND threaded sim.streams.1rank sim.memory)
  list(APPEND others sim.1gpu sim.lazy.2ranks sim.training.1gpu sim.faults)
endif()
set_tests_properties(${threaded} PROPERTIES LABELS "asan;tsan")
set_tests_properties(${others} PROPERTIES LABELS asan)
set_tests_properties(host.tcp.lazy host.tcp.training host.tcp.shards PROPERTIES LABELS tsan)
set_tests_properties(host.tcp.regroup PROPERTIES LABELS "asan;tsan")

# Examples and benchmarks check their own results.
function(add_program_test name ranks program)
  set(environment BENCH_CHECK_ONLY=1 REPLIQ_TIMEOUT=60)
  if(name MATCHES "^sim")
    list(APPEND environment LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/sim)
  endif()
  add_test(NAME ${name} COMMAND ${launch}/local-mpirun.sh -np ${ranks} env ${environment}
                                $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES TIMEOUT 120)
endfunction()

add_program_test(example.broadcast 2 example_01_broadcast)
set_tests_properties(example.broadcast PROPERTIES PASS_REGULAR_EXPRESSION "rank 1, device 0 .*: 3")
foreach(case gpt2 window small memory)
  add_program_test(bench.${case} 2 bench_broadcast ${case})
endforeach()
add_program_test(example.workspaces 1 example_03_workspaces)
set_tests_properties(example.workspaces PROPERTIES PASS_REGULAR_EXPRESSION
  "pass 1: [1-9].*pass 2: 0 allocations.pass 3: 0 allocations.pass 4: 0 allocations")
foreach(case small mixed scaling bump)
  add_program_test(bench.alloc.${case} 1 bench_memory ${case})
endforeach()
add_program_test(example.lazy 3 example_04_lazy)
set_tests_properties(example.lazy PROPERTIES PASS_REGULAR_EXPRESSION
  "rank 2 used version 20: encoder 20, decoder 20")
foreach(case fresh_read idle commit reads)
  add_program_test(bench.lazy.${case} 2 bench_lazy ${case})
endforeach()
add_program_test(bench.cold 2 bench_cold load)
add_program_test(bench.striped 2 bench_striped load)
add_program_test(bench.scaling 2 bench_scaling arrays)
add_program_test(bench.tracing 1 bench_tracing commit)
foreach(case resnet50 lent scalar)
  add_program_test(bench.average.${case} 2 bench_average ${case})
endforeach()
foreach(case relay small)
  add_job_test(bench.lazy.${case} PROGRAM bench_lazy HOSTS 2 RANKS 1 DEVICES host ARGUMENTS ${case}
               ENVIRONMENT BENCH_CHECK_ONLY=1)
endforeach()
foreach(case small whole fastlink)
  add_job_test(bench.steps.${case} PROGRAM bench_steps HOSTS 2 RANKS 1 DEVICES host ARGUMENTS ${case}
               ENVIRONMENT BENCH_CHECK_ONLY=1)
endforeach()
foreach(case cold egress commit pause)
  add_job_test(bench.follow.${case} PROGRAM bench_follow HOSTS 2 RANKS 1 DEVICES host ARGUMENTS ${case}
               ENVIRONMENT BENCH_CHECK_ONLY=1)
endforeach()
foreach(case broadcast average loopback)
  add_job_test(bench.tcp.${case} PROGRAM bench_tcp HOSTS 2 RANKS 1 DEVICES host ARGUMENTS ${case}
               ENVIRONMENT BENCH_CHECK_ONLY=1)
endforeach()
if(REPLIQ_HAS_NCCL)
  add_program_test(sim.bench.steps 1 bench_gpu_steps kernels)
  add_program_test(sim.bench.allocate 1 bench_gpu_memory allocate)
  add_program_test(sim.bench.load 1 bench_gpu_transfers load)
  add_program_test(sim.bench.pull 1 bench_gpu_transfers pull)
  add_program_test(sim.bench.broadcast 2 bench_gpu_transfers broadcast)
  add_program_test(sim.bench.average 2 bench_gpu_transfers average)
  add_program_test(sim.bench.flatten 1 bench_gpu_transfers flatten)
endif()

add_test(NAME package COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/check.sh ${PROJECT_BINARY_DIR})
add_test(NAME package.fetch COMMAND ${on_request} ${CMAKE_CURRENT_SOURCE_DIR}/package/fetch.sh)
add_test(NAME package.wheel COMMAND ${on_request} ${CMAKE_CURRENT_SOURCE_DIR}/package/wheel.sh)
set_tests_properties(package package.fetch package.wheel PROPERTIES TIMEOUT 1500 SKIP_RETURN_CODE 77)

# launch/python.sh makes this environment.
set(python ${PROJECT_SOURCE_DIR}/build/venv/bin/python)
# Without it, each process that imports PyTorch spends seconds on compiling it.
set(bytecode PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache)
function(add_pytest name path)
  cmake_parse_arguments(PARSE_ARGV 2 py ON_REQUEST RANKS ENVIRONMENT)
  set(launcher env)
  if(py_RANKS)
    # A rank that went on alone after a failure would be out of step.
    set(launcher ${launch}/local-mpirun.sh -np ${py_RANKS} env PYTEST_ADDOPTS=--exitfirst)
  endif()
  if(py_ON_REQUEST)
    list(PREPEND launcher ${on_request})
  endif()
  add_test(NAME ${name} COMMAND sh -c [[
    test -x "$0" || { echo "skipped: needs the Python packages that launch/test.sh installs"; exit 77; }
    exec "$@"]] ${python} ${launcher} BUILD_FOLDER=${PROJECT_BINARY_DIR} REPLIQ_TIMEOUT=60
    OMP_NUM_THREADS=1 ${bytecode} ${py_ENVIRONMENT} ${python} -m pytest ${CMAKE_CURRENT_SOURCE_DIR}/${path})
  set_tests_properties(${name} PROPERTIES TIMEOUT 2000 SKIP_RETURN_CODE 77 COST 100)
endfunction()

add_pytest(cli cli)
add_pytest(cluster cluster)
if(REPLIQ_PYTHON)
  add_pytest(python.1rank python/ranks RANKS 1
             ENVIRONMENT REPLIQ_DEVICES=host PYTEST_ADDOPTS=--ignore-glob=*like_ddp.py)
  add_pytest(python.3ranks python/ranks RANKS 3 ENVIRONMENT REPLIQ_DEVICES=host)
  set(like_ddp python/ranks/test_like_ddp.py ENVIRONMENT REPLIQ_DEVICES=host)
  add_pytest(python.like_ddp.2ranks ${like_ddp} RANKS 2 ON_REQUEST)
  add_pytest(python.like_ddp.4ranks ${like_ddp} RANKS 4 ON_REQUEST)
  add_pytest(python.sharded.4ranks python/ranks/test_sharded_modules.py RANKS 4 ENVIRONMENT REPLIQ_DEVICES=host)
  add_pytest(python.outside python/outside)
  add_pytest(python.following python/following)
  add_pytest(survive survive)
  if(REPLIQ_HAS_NCCL)
    set(simulator LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/sim)
    add_pytest(sim.python.streams python/gpu RANKS 1 ENVIRONMENT ${simulator})
    add_pytest(sim.python.streams.old_driver python/gpu RANKS 1 ENVIRONMENT ${simulator} SIM_CONTEXT_EVENTS=0)
    add_pytest(sim.python.2ranks python/ranks/test_store.py RANKS 2 ENVIRONMENT ${simulator} SIM_GPUS=2)
  endif()
else()
  add_skipped_test(python "launch/python.sh builds the Python package")
endif()
