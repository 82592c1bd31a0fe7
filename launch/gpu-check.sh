#!/usr/bin/env bash
# Usage: gpu-check.sh
#
# On a machine with a GPU, from the binaries in build/: the tests on real CUDA and NCCL, then the
# GPU benchmarks. One GPU is enough. It builds nothing, and stops within 8 minutes.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$root/build/bin
gpus=$("$root/launch/gpus.sh")
if [[ $gpus -eq 0 || ! -x $bin/gpu_tests ]]; then
  echo "gpu-check.sh needs a GPU, and a build with CUDA from launch/setup.sh" >&2
  exit 1
fi
nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader
# With fewer hardware queues than streams, one that a test stalls would block others.
export CUDA_DEVICE_MAX_CONNECTIONS=32
export REPLIQ_TIMEOUT=30 NCCL_DEBUG=${NCCL_DEBUG:-WARN}

passed=0
failed=0
not_run=0
budget_seconds=460

# step SECONDS TITLE COMMAND...
step() {
  local limit=$1 title=$2 status=0 left=$((budget_seconds - SECONDS))
  shift 2
  echo "== $title"
  ((left <= 0)) || timeout --kill-after=5 $((limit < left ? limit : left)) "$@" || status=$?
  if ((left <= 0 || (status == 124 && left < limit) || status == 77)); then
    echo "== NOT RUN, for lack of time or of namespaces: $title"
    not_run=$((not_run + 1))
  elif ((status == 0)); then
    passed=$((passed + 1))
  else
    echo "== FAILED: $title"
    failed=$((failed + 1))
  fi
}

# suite SECONDS RANKS DEVICES TRANSPORTS FILTER PROGRAM [WRAPPER...]
suite() {
  step "$1" "$6 on $2 x $3: $4" "$root/launch/local-mpirun.sh" -np "$2" "${@:7}" \
    env REPLIQ_DEVICES="$3" EXPECTED_TRANSPORTS="$4" "$bin/$6" --gtest_filter="$5" --gtest_brief=1
}

# NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
# shellcheck disable=SC2016 # Each rank expands it.
as_separate_hosts=(env NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1
  NCCL_SHM_DISABLE=1 NCCL_NVLS_ENABLE=0 NCCL_MNNVL_ENABLE=0
  sh -c 'NCCL_HOSTID=rank$PMIX_RANK exec "$@"' sh)
# Each test starts NCCL anew, which takes seconds, so NCCL gets a selection.
for_nccl='Broadcasts.Come*:Broadcasts.Move*:Broadcasts.Take*:Packing.*:Stores.Follow*'
for_nccl+=':Checkpoints.Load*:OutOfMemory*:Deadlines.AnAbsent*'
averages='*Averages.Match*:*Averages.Follow*/2:*Averages.Start*/0'
two_gpus=$(cut -d, -f1,2 <<<"${CUDA_VISIBLE_DEVICES:-0,1}")

# What matters most comes first.
suite 40 1 cuda:0,0 "peer copy" '*' gpu_tests
suite 30 1 cuda:0,0 "peer copy" '*' memory_tests
suite 40 1 cuda:0,0 "peer copy" '-Huge*' job_tests
suite 20 1 cuda:0,0 "peer copy" '*' training_tests
step 20 "the CUDA example" "$bin/example_06_cuda"
suite 80 2 cuda:0 NCCL "$for_nccl" job_tests "${as_separate_hosts[@]}"
suite 40 2 cuda:0 NCCL "$averages" training_tests "${as_separate_hosts[@]}"
step 100 benchmarks env ALREADY_BUILT=1 "$root/launch/bench.sh" gpu
suite 40 2 cuda:0 none '*' lazy_tests env REPLIQ_LOG_LEVEL=error EXPECTED_PATH=exported
if [[ $gpus -gt 1 ]]; then
  suite 60 2 cuda NCCL "$for_nccl" job_tests env CUDA_VISIBLE_DEVICES="$two_gpus"
  suite 30 2 cuda NCCL "$averages" training_tests env CUDA_VISIBLE_DEVICES="$two_gpus"
  suite 30 2 cuda NCCL 'LazyReads.TakeThe*' lazy_tests \
    env CUDA_VISIBLE_DEVICES="$two_gpus" EXPECTED_PATH=exported
  suite 40 1 cuda:0,1 NCCL 'StreamOrder.*' gpu_tests
fi
if [[ -x $root/build/venv/bin/python && -d $root/build/python ]]; then
  step 60 "PyTorch" "$root/launch/local-mpirun.sh" -np 2 env REPLIQ_DEVICES=cuda:0 \
    REPLIQ_LOG_LEVEL=error "$root/build/venv/bin/python" -m pytest -qx "$root/tests/python/ranks"
fi
suite 60 2 cuda:0 "MPI+pinned staging" '-Huge*' job_tests env REPLIQ_LOG_LEVEL=error
suite 40 2 cuda:0 NCCL 'LazyReads.AreSpared*' lazy_tests "${as_separate_hosts[@]}"
step 30 "a fetch by NCCL" "$root/launch/virtual-hosts.sh" 2 1 "${as_separate_hosts[@]}" env \
  NCCL_SOCKET_IFNAME=eth0 REPLIQ_DEVICES=cuda:0 REPLIQ_NCCL_FETCH=on EXPECTED_PATH=nccl \
  "$bin/lazy_tests" --gtest_filter='LazyReads.TakeThe*' --gtest_brief=1
suite 50 3 cuda:0,0 "NCCL+peer copy" 'Broadcasts.Come*:Broadcasts.Take*:Stores.Follow*' job_tests \
  "${as_separate_hosts[@]}"
suite 40 2 cuda:0 NCCL 'Huge.*' job_tests "${as_separate_hosts[@]}"

echo "$passed passed, $failed failed, $not_run not run"
[[ $failed -eq 0 ]]
