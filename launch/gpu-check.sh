#!/usr/bin/env bash
# Usage: gpu-check.sh [--list] [--seconds N] [--logs FOLDER] [STEP...]
#
# Runs the tests on real CUDA and NCCL, and the GPU benchmarks: the given steps, or all, the most
# telling first. One GPU is enough. It builds nothing: it runs in a tree that launch/test.sh has
# built, or in the folder that launch/gpu-pack.sh makes. It stops after N seconds, 1200 by default.
# The exit status is 0 if every step passed, 1 if any failed, and 3 if some were only skipped.
# shellcheck disable=SC2317 # Steps are called by name.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$root/build/bin
steps=(streams replicate nccl pytorch stores averages nccl_averages nccl_lent memory lazy python
  training pytorch_nccl fsdp full_gpu regroup kills pytorch_steps pytorch_kills pytorch_newcomers
  pytorch_gradients pytorch_graphs shards followers memcheck racecheck doctor example benchmarks
  two_gpus staged nccl_lazy nccl_fetch three_ranks huge)
longest_step_seconds=200

# A step runs in a process of its own, and ends there with this status if it cannot run.
skipped=77
skip() {
  echo "skipped: $1"
  exit "$skipped"
}
mpi() { "$root/launch/local-mpirun.sh" -np "$@"; }

# NCCL refuses two ranks on one GPU unless they seem to be on different hosts.
# shellcheck disable=SC2016 # Each rank expands it.
as_separate_hosts=(env NCCL_SOCKET_IFNAME=lo NCCL_NET=Socket NCCL_IB_DISABLE=1 NCCL_P2P_DISABLE=1
  NCCL_SHM_DISABLE=1 NCCL_NVLS_ENABLE=0 NCCL_MNNVL_ENABLE=0
  sh -c 'NCCL_HOSTID=rank$PMIX_RANK exec "$@"' sh)
# Each test starts NCCL anew, which takes seconds, so NCCL gets a selection.
for_nccl='Broadcasts.Come*:Broadcasts.Move*:Broadcasts.Take*:Packing.*:Stores.Follow*'
for_nccl+=':Checkpoints.Load*:OutOfMemory*:Deadlines.AnAbsent*'
averages='*Averages.Match*:*Averages.Follow*/2:*Averages.Start*/0:Arithmetic.AMean*:CopyBroadcasts.Give*:Multicasts.*'
newcomers='newcomer or a_join'

# any_passed PATTERN COMMAND...: test runners succeed even when they skip every test.
any_passed() {
  local output
  output=$(mktemp)
  "${@:2}" | tee "$output"
  grep -qE "$1" "$output" || skip "it ran no test"
  rm "$output"
}

# suite RANKS DEVICES TRANSPORTS FILTER PROGRAM [WRAPPER...]
suite() {
  any_passed 'PASSED +\] [1-9]' mpi "$1" env REPLIQ_DEVICES="$2" EXPECTED_TRANSPORTS="$3" "${@:6}" \
    "$bin/$5" --gtest_filter="$4" --gtest_color=no
}

# pytests RANKS PATH FILTER [WRAPPER...]
pytests() {
  any_passed '[1-9][0-9]* passed' mpi "$1" env REPLIQ_DEVICES=cuda:0 "${@:4}" \
    "$PYTHON" -m pytest -q --maxfail 9 "$root/tests/python/$2" -k "$3"
}

# survivals FILE FILTER: these tests start ranks themselves.
survivals() {
  any_passed '[1-9][0-9]* passed' "${as_separate_hosts[@]}" env REPLIQ_DEVICES=cuda:0 \
    "$PYTHON" -m pytest -q --maxfail 9 "$root/tests/survive/$1" -k "$2"
}

need_python() {
  local wanted
  if [[ -d $root/site ]]; then
    wanted=$(<"$root/site/version")
    [[ $("$PYTHON" -V) == "Python $wanted".* ]] ||
      skip "it was packed for Python $wanted, and this is $("$PYTHON" -V); pass gpu-pack.sh that version"
  else
    [[ -d $root/build/python ]] || skip "launch/python.sh has not built the package"
  fi
  "$PYTHON" -c 'import numpy' || skip "$PYTHON has no NumPy"
}

need_pytorch() {
  need_python
  "$PYTHON" -c 'import torch; assert torch.cuda.is_available()' ||
    skip "$PYTHON has no PyTorch that sees a GPU"
}

need_hardware() { [[ $CARD != *simulated* ]] || skip "the simulator cannot run it"; }

# sanitize TOOL FILTER PROGRAM [FILTER PROGRAM]...: those tests, and the kernels that code steps.
sanitize() {
  need_hardware
  command -v compute-sanitizer >/dev/null || skip "there is no compute-sanitizer"
  local tool=(compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no)
  if [[ $(mpi 1 "${tool[@]}" "$bin/example_06_cuda" 2>&1) == *"not supported"* ]]; then
    skip "compute-sanitizer does not support this device"
  fi
  while shift && [[ $# -gt 0 ]]; do
    suite 1 cuda:0,0 "peer copy" "$1" "$2" env REPLIQ_ALLOCATOR=direct "${tool[@]}"
    shift
  done
  BENCH_CHECK_ONLY=1 mpi 1 "${tool[@]}" "$bin/bench_gpu_steps" kernels
}

step_streams() { suite 1 cuda:0,0 "peer copy" '*' gpu_tests; }
step_memory() { suite 1 cuda:0,0 "peer copy" '*' memory_tests; }
step_stores() { suite 1 cuda:0,0 "peer copy" '-Huge*' job_tests; }
step_averages() { suite 1 cuda:0,0 "peer copy" '*' training_tests; }
step_nccl() { suite 2 cuda:0 NCCL "$for_nccl" job_tests "${as_separate_hosts[@]}"; }
step_nccl_averages() { suite 2 cuda:0 NCCL "$averages" training_tests "${as_separate_hosts[@]}"; }
step_nccl_lent() { suite 2 cuda:0 NCCL '*LentBroadcasts.*' training_tests "${as_separate_hosts[@]}"; }
step_nccl_lazy() { suite 2 cuda:0 NCCL 'LazyReads.AreSpared*' lazy_tests "${as_separate_hosts[@]}"; }
step_lazy() { suite 2 cuda:0 none '*' lazy_tests env REPLIQ_LOG_LEVEL=error EXPECTED_PATH=exported; }
step_staged() { suite 2 cuda:0 "MPI+pinned staging" '-Huge*' job_tests env REPLIQ_LOG_LEVEL=error; }
step_shards() { suite 2 cuda:0 NCCL '*' shard_tests "${as_separate_hosts[@]}"; }
step_followers() { suite 1 cuda:0,0 "peer copy" '*' follow_tests; }
step_huge() { suite 2 cuda:0 NCCL 'Huge.*' job_tests "${as_separate_hosts[@]}"; }
step_doctor() { mpi 2 "${as_separate_hosts[@]}" "$bin/repliq" doctor --devices cuda:0; }
step_example() { need_hardware && mpi 1 "$bin/example_06_cuda"; }
step_benchmarks() { need_hardware && ALREADY_BUILT=1 "$root/launch/bench.sh" gpu; }
step_python() { need_python && pytests 2 ranks/test_store.py "" env REPLIQ_LOG_LEVEL=error; }
step_pytorch() { need_pytorch && pytests 1 ranks "not fills_the_gpu"; }
step_full_gpu() { need_pytorch && pytests 1 ranks/test_torch_on_gpus.py fills_the_gpu; }
step_racecheck() { sanitize racecheck 'Stores.*' job_tests; }

step_pytorch_nccl() {
  need_pytorch
  pytests 2 ranks/test_torch.py "logits or distributed_data_parallel" "${as_separate_hosts[@]}"
  pytests 2 ranks "data_parallel or like_ddp or warm_step" "${as_separate_hosts[@]}"
}

step_fsdp() { need_pytorch && pytests 2 ranks/test_torch_on_gpus.py fsdp "${as_separate_hosts[@]}"; }

step_training() {
  need_pytorch
  mpi 2 "${as_separate_hosts[@]}" "$PYTHON" "$root/examples/07_data_parallel.py" |
    grep -E 'accuracy (9[5-9]|100)\..*; 0 tensors differ'
}

step_regroup() {
  suite 3 cuda:0 NCCL '*Outlive*' regroup_tests "${as_separate_hosts[@]}" env TEST_OVER_TCP_AT=127.0.0.1
}

# Otherwise NCCL's status service keeps a socket for each lost rank, and malloc what NCCL has freed.
step_kills() {
  need_python
  KILLS=9 NCCL_RAS_ENABLE=0 MALLOC_MMAP_THRESHOLD_=131072 survivals test_chaos.py "random_moments and False"
}

step_pytorch_steps() { need_pytorch && survivals test_hidden_state.py "not ($newcomers)"; }
step_pytorch_newcomers() { need_pytorch && survivals test_hidden_state.py "$newcomers"; }
step_pytorch_kills() { need_pytorch && survivals test_steps.py "backward-False or source_may_die"; }
step_pytorch_gradients() { need_pytorch && survivals test_kept_gradients.py gradients; }
step_pytorch_graphs() { need_pytorch && survivals test_steps.py graph; }

step_memcheck() {
  sanitize memcheck 'Broadcasts.*:Stores.*' job_tests "$averages" training_tests 'Arrays.*' memory_tests
}

step_three_ranks() {
  suite 3 cuda:0,0 "NCCL+peer copy" 'Broadcasts.Come*:Broadcasts.Take*:Stores.Follow*' job_tests \
    "${as_separate_hosts[@]}"
}

step_replicate() {
  command -v "$PYTHON" >/dev/null || skip "there is no Python to compare the files with"
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  mpi 1 env REPLIQ_DEVICES=host "$bin/example_02_checkpoint" "$folder/in"
  mpi 2 "${as_separate_hosts[@]}" "$bin/repliq" replicate "$folder/in" --devices cuda:0 \
    --save "$folder/out-{rank}" | tee "$folder/report"
  grep -q '^transport *NCCL' "$folder/report"
  "$PYTHON" "$root/launch/same_arrays.py" "$bin/repliq" "$folder/in" "$folder"/out-{0,1}
}

step_nccl_fetch() {
  any_passed 'PASSED +\] [1-9]' "$root/launch/virtual-hosts.sh" 2 1 "${as_separate_hosts[@]}" env \
    NCCL_SOCKET_IFNAME=eth0 REPLIQ_DEVICES=cuda:0 REPLIQ_NCCL_FETCH=on EXPECTED_PATH=nccl \
    "$bin/lazy_tests" --gtest_filter='LazyReads.TakeThe*' --gtest_color=no
}

step_two_gpus() {
  [[ $("$root/launch/gpus.sh") -gt 1 ]] || skip "there is one GPU"
  CUDA_VISIBLE_DEVICES=$(cut -d, -f1,2 <<<"${CUDA_VISIBLE_DEVICES:-0,1}")
  export CUDA_VISIBLE_DEVICES
  suite 2 cuda NCCL "$for_nccl" job_tests
  suite 2 cuda NCCL "$averages:*LentBroadcasts.*" training_tests
  suite 2 cuda NCCL 'LazyReads.TakeThe*' lazy_tests env EXPECTED_PATH=exported
  suite 1 cuda:0,1 NCCL 'StreamOrder.*:WorkingCopyOrder.*' gpu_tests
}

set_up() {
  local libraries=()
  [[ -n ${PYTHON:-} || ! -x $root/build/venv/bin/python ]] || PYTHON=$root/build/venv/bin/python
  export PYTHON=${PYTHON:-python3}
  if [[ -d $root/mpi ]]; then
    # NCCL is too large to pack, so it and the CUDA runtime are those that pip installed for PyTorch.
    mapfile -t libraries < <("$PYTHON" -c 'import glob, sys
for folder in filter(None, sys.path):
    for name in "nccl", "cu[0-9]*", "cuda_runtime":
        for found in glob.glob(f"{glob.escape(folder)}/nvidia/{name}/lib"):
            print(found)')
    libraries+=("$root/build/lib" "$root/mpi/lib" ${LD_LIBRARY_PATH:+"$LD_LIBRARY_PATH"})
    LD_LIBRARY_PATH=$(IFS=: && echo "${libraries[*]}")
    export LD_LIBRARY_PATH PATH=$root/mpi/usr/bin:$PATH PYTHONPATH=$root/site${PYTHONPATH:+:$PYTHONPATH}
    export OPAL_DESTDIR=$root/mpi PMIX_MCA_mca_base_component_path=$root/mpi/pmix
    export PMIX_MCA_pcompress_base_silence_warning=1
    export OMPI_MCA_plm_rsh_agent=false # mpirun insists on one, even for a job on one host.
  fi
  # With fewer hardware queues than streams, one that a test stalls would block others.
  export CUDA_DEVICE_MAX_CONNECTIONS=32 REPLIQ_TIMEOUT=30 NCCL_DEBUG=${NCCL_DEBUG:-WARN}
  export PATH=$PATH:/usr/local/cuda/bin
  # Where PyTorch's folder is read-only, each process would otherwise compile it anew.
  export PYTHONDONTWRITEBYTECODE='' PYTHONPYCACHEPREFIX=$root/build/pycache

  if [[ $("$root/launch/gpus.sh") -eq 0 || ! -x $bin/gpu_tests ]]; then
    echo "gpu-check.sh needs a GPU that nvidia-smi lists, and a build with CUDA" >&2
    exit 1
  fi
  if ldd "$bin/gpu_tests" | grep 'not found' >&2; then
    echo "gpu-check.sh needs those libraries: set PYTHON to one with PyTorch for that CUDA" >&2
    exit 1
  fi
  CARD=$(nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv,noheader)
  export CARD
}

# Prints the step's outcome, with its reason.
run_step() {
  local log=$logs/$1.log status=0 start=$SECONDS left=$((seconds - SECONDS))
  local limit=$((left < longest_step_seconds ? left : longest_step_seconds))
  if ((left <= 0)); then
    echo "skipped: no time was left"
    return
  fi
  timeout --kill-after=5 $limit "$0" --step "$1" </dev/null >"$log" 2>&1 || status=$?
  if ((status == 0)); then
    echo "passed in $((SECONDS - start)) s"
  elif ((status == skipped)) && grep -q '^skipped: ' "$log"; then
    grep '^skipped: ' "$log" | tail -1
  elif ((SECONDS - start < limit)); then
    echo "failed: exit status $status"
  elif ((limit < longest_step_seconds)); then
    echo "skipped: time ran out after $limit s of it"
  else
    echo "failed: no end within $limit s"
  fi
}

usage() {
  sed -n '2,7s/^# \?//p' "$0" >&2
  echo "Steps: ${steps[*]}" >&2
  exit 2
}

if [[ ${1:-} == --step ]]; then
  "step_$2"
  exit
fi

seconds=1200
logs=
chosen=()
while [[ $# -gt 0 ]]; do
  case $1 in
    --list) printf '%s\n' "${steps[@]}" && exit ;;
    --seconds) [[ ${2:-} =~ ^[1-9][0-9]{0,6}$ ]] || usage; seconds=$2 && shift ;;
    --logs) [[ $# -gt 1 ]] || usage; logs=$2 && shift ;;
    *) declare -F "step_$1" >/dev/null || usage; chosen+=("$1") ;;
  esac
  shift
done
[[ ${#chosen[@]} -gt 0 ]] || chosen=("${steps[@]}")

set_up
logs=${logs:-$(mktemp -d)}
mkdir -p "$logs"
echo "$CARD"
declare -A count=([passed]=0 [failed]=0 [skipped]=0)
summary=()
for step in "${chosen[@]}"; do
  outcome=$(run_step "$step")
  ((++count[${outcome%%[: ]*}]))
  summary+=("$(printf '%-14s %s' "$step" "$outcome")")
  echo "${summary[-1]}"
  if [[ $outcome == failed* ]]; then
    { grep -vE '^\[ +(RUN|OK) +\]' "$logs/$step.log" || true; } | tail -30 | sed 's/^/    /'
  elif [[ $step == benchmarks && $outcome == passed* ]]; then
    sed 's/^/    /' "$logs/$step.log"
  fi
done

((count[failed] == 0)) || printf '%s\n' "" "${summary[@]}"
echo "${count[passed]} passed, ${count[failed]} failed, ${count[skipped]} skipped; logs are in $logs"
exit $((count[failed] > 0 ? 1 : count[skipped] > 0 ? 3 : 0))
