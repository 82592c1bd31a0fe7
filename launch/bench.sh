#!/usr/bin/env bash
# Usage: bench.sh GROUP [--json FILE] [--traces FOLDER]
#
# Runs one group of benchmarks, and prints a table. A ratio above 1 is in repliq's favour.
# Groups: broadcast, memory, lazy, average (each with its GPU cases where it can), gpu (those alone),
# steps (the end of lazy, on the Hugging Face model in STEP_MODEL), follow, shards, survive, scaling,
# tcp, torch, tracing.
# --traces makes a case of memory from each .csv file in FOLDER.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$root/build/bin

usage() {
  sed -n '2,7s/^# \?//p' "$0" >&2
  exit 2
}

# A rank that has a core to itself should spin, which is the baselines' best case.
on_ranks() {
  YIELD_WHEN_IDLE=$(($1 > $(nproc))) "$root/launch/local-mpirun.sh" -np "$@"
}

on_hosts() {
  LINK_RATE=1gbit "$root/launch/virtual-hosts.sh" "$@" || [[ $? -eq 77 ]]
}

on_all_gpus() {
  local gpus
  gpus=$("$root/launch/gpus.sh")
  if [[ $gpus -gt 1 && -x $bin/bench_gpu_transfers ]]; then
    on_ranks "$gpus" "$bin/bench_gpu_transfers" "$1"
  else
    echo "skipped: the NCCL $1 needs two GPUs, and a build with CUDA and NCCL"
  fi
}

gpu_broadcast() {
  on_one_gpu bench_gpu_transfers load
  on_one_gpu bench_gpu_transfers pull
  on_all_gpus broadcast
}

group_broadcast() {
  on_ranks 2 "$bin/bench_broadcast" gpt2
  on_ranks 4 "$bin/bench_broadcast" gpt2
  on_ranks 4 "$bin/bench_broadcast" window
  [[ -n ${ALREADY_BUILT:-} ]] || "$root/launch/python.sh"
  on_ranks 4 "$root/build/venv/bin/python" "$root/benchmarks/against_shared_memory.py"
  on_ranks 2 "$bin/bench_broadcast" small
  on_hosts 2 2 "$bin/bench_broadcast" hosts
  on_ranks 4 "$bin/bench_broadcast" memory
  on_ranks 4 "$bin/bench_cold" load
  on_hosts 4 1 "$bin/bench_striped" load
  gpu_broadcast
}

# on_one_gpu PROGRAM CASE
on_one_gpu() {
  if [[ $("$root/launch/gpus.sh") -gt 0 && -x $bin/$1 ]]; then
    on_ranks 1 "$bin/$1" "$2"
  else
    echo "skipped: $1 needs a GPU, and a build with CUDA"
  fi
}

group_memory() {
  local case
  for case in small mixed scaling bump; do on_ranks 1 "$bin/bench_memory" "$case"; done
  if [[ -n $traces ]]; then
    on_ranks 1 "$bin/bench_traces" replay "$traces"
  else
    echo "skipped: the trace cases need --traces FOLDER"
  fi
  on_one_gpu bench_gpu_memory allocate
}

group_lazy() {
  local case
  for case in fresh_read idle commit; do
    "$root/launch/local-mpirun.sh" -np 2 "$bin/bench_lazy" "$case"
  done
  on_hosts 2 1 "$bin/bench_lazy" reads
  on_hosts 2 1 "$bin/bench_lazy" small
  on_hosts 4 1 "$bin/bench_lazy" relay
  group_steps
}

make_steps() {
  local model=${STEP_MODEL:-openai-community/gpt2}
  export BENCH_STEPS=${XDG_CACHE_HOME:-$HOME/.cache}/repliq/steps/${model//\//--}
  [[ -n ${ALREADY_BUILT:-} ]] || "$root/launch/python.sh"
  "$root/build/venv/bin/python" "$root/benchmarks/make_step.py" "$model" 3e-6 "$BENCH_STEPS/small"
  "$root/build/venv/bin/python" "$root/benchmarks/make_step.py" "$model" 1e-4 "$BENCH_STEPS/large"
}

group_follow() {
  local case
  make_steps
  on_hosts 2 1 "$bin/bench_follow" cold
  on_hosts 4 1 "$bin/bench_follow" egress
  for case in commit pause; do on_ranks 1 "$bin/bench_follow" "$case"; done
}

group_steps() {
  local case
  make_steps
  for case in small large fp32 whole; do on_hosts 2 1 "$bin/bench_steps" "$case"; done
  "$root/launch/virtual-hosts.sh" 2 1 "$bin/bench_steps" fastlink || [[ $? -eq 77 ]]
  on_one_gpu bench_gpu_steps kernels
}

group_average() {
  local case
  for case in resnet50 gpt2 lent; do on_ranks 2 "$bin/bench_average" "$case"; done
  on_ranks 4 "$bin/bench_average" resnet50
  on_ranks 16 "$bin/bench_average" scalar
  on_hosts 2 2 "$bin/bench_average" hosts
  on_one_gpu bench_gpu_transfers flatten
  on_all_gpus average
}

group_scaling() {
  local case
  for case in bytes arrays; do "$root/launch/local-mpirun.sh" -np 2 "$bin/bench_scaling" "$case"; done
}

group_tcp() {
  on_hosts 2 1 "$bin/bench_tcp" broadcast
  on_hosts 2 1 "$bin/bench_tcp" average
  "$root/launch/virtual-hosts.sh" 2 1 "$bin/bench_tcp" loopback || [[ $? -eq 77 ]]
}

group_torch() {
  local meeting
  "$root/launch/python.sh"
  meeting=$(mktemp --dry-run)
  "$root/launch/local-mpirun.sh" -np 2 "$root/build/venv/bin/python" \
    "$root/benchmarks/against_gloo.py" "$meeting"
  # On a virtual host, since torchrun's store listens on every interface.
  "$root/launch/virtual-hosts.sh" 1 0 "$root/build/venv/bin/python" -m torch.distributed.run \
    --nproc-per-node 2 "$root/benchmarks/against_gloo.py" "$meeting-torchrun" || [[ $? -eq 77 ]]
  # As by default where each rank has a slot, MPI does not yield. It would at every poll, to compute.
  local train=("$root/build/venv/bin/python" "$root/benchmarks/against_ddp.py")
  on_ranks 2 env GLOO_SOCKET_IFNAME=lo "${train[@]}" "$meeting-2ranks"
  YIELD_WHEN_IDLE=0 on_hosts 2 1 env GLOO_SOCKET_IFNAME=eth0 "${train[@]}" "$meeting-2hosts"
  YIELD_WHEN_IDLE=0 on_hosts 2 2 env GLOO_SOCKET_IFNAME=eth0 "${train[@]}" "$meeting-2x2hosts"
}

group_shards() {
  local meeting python=$root/build/venv/bin/python
  [[ -n ${ALREADY_BUILT:-} ]] || "$root/launch/python.sh"
  meeting=$(mktemp --dry-run)
  export OMP_NUM_THREADS=1
  on_ranks 3 env GLOO_SOCKET_IFNAME=lo "$python" "$root/benchmarks/against_gather.py" "$meeting" export
  # The first case has downloaded the model, which the virtual hosts cannot.
  on_hosts 2 2 env GLOO_SOCKET_IFNAME=eth0 HF_HUB_OFFLINE=1 "$python" "$root/benchmarks/against_gather.py" \
    "$meeting-hosts" hosts
}

group_survive() {
  local python=$root/build/venv/bin/python torchft=$root/build/torchft
  [[ -n ${ALREADY_BUILT:-} ]] || "$root/launch/python.sh"
  if [[ ! -x $torchft/bin/torchft_lighthouse ]]; then
    "$python" -m pip install --quiet --target "$torchft" opentelemetry-{sdk,exporter-otlp-proto-http}==1.39.0
    "$python" -m pip install --quiet --target "$torchft" --no-deps --upgrade torchft==0.2.0
  fi
  # Without cached bytecode, each replacement would compile PyTorch anew.
  local run=(env PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX="$root/build/pycache" OMP_NUM_THREADS=1
    GLOO_SOCKET_IFNAME=eth0 PYTHONPATH="$torchft" PATH="$torchft/bin:$PATH"
    "$python" "$root/benchmarks/survive.py")
  "$root/launch/virtual-hosts.sh" 1 0 "${run[@]}" || [[ $? -eq 77 ]]
  LINK_RATE=1gbit "$root/launch/virtual-hosts.sh" 3 0 "${run[@]}" hosts || [[ $? -eq 77 ]]
}

group_tracing() {
  on_ranks 1 "$bin/bench_tracing" commit
}

gpu_training() {
  local python=${PYTHON:-$root/build/venv/bin/python}
  if "$python" -c 'import torch, transformers; assert torch.cuda.is_available()' 2>/dev/null; then
    NCCL_SOCKET_IFNAME=lo "$python" "$root/benchmarks/gpu_training.py" "$(mktemp --dry-run)"
  else
    echo "skipped: gpu_training.py needs a GPU, and a Python with PyTorch and Transformers"
  fi
}

group_gpu() {
  gpu_broadcast
  on_all_gpus average
  on_one_gpu bench_gpu_transfers flatten
  on_one_gpu bench_gpu_steps kernels
  on_one_gpu bench_gpu_memory allocate
  gpu_training
}

group=${1:-}
json=
traces=
declare -F "group_$group" >/dev/null || usage
shift
while [[ $# -gt 0 ]]; do
  [[ $# -ge 2 ]] || usage
  case $1 in
    --json) json=$2 ;;
    --traces) traces=$2 ;;
    *) usage ;;
  esac
  shift 2
done
[[ -z $json ]] || : >>"$json" # Fails now, and not after the measurements.
[[ -z $traces ]] || ls -- "$traces/" >/dev/null
if [[ -z ${ALREADY_BUILT:-} ]]; then
  "$root/launch/setup.sh"
  "$root/launch/packages.sh" iproute2 util-linux mount hostname
fi

BENCH_JSON_LINES=$(mktemp)
export BENCH_JSON_LINES
trap 'rm -f "$BENCH_JSON_LINES"' EXIT

printf '%-30s %9s %9s %-6s %6s  %s\n' case ours baseline unit ratio against
"group_$group"
[[ -z $json ]] || printf '[\n%s\n]\n' "$(sed '$!s/$/,/' "$BENCH_JSON_LINES")" >"$json"
