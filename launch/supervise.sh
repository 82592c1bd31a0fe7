#!/usr/bin/env bash
# Usage: repliq-run --survive [OPTIONS] PROGRAM [ARGUMENTS...]
#
# Starts this host's ranks of a job that outlives lost ranks, and replaces each that dies. For a job
# on several hosts, run it on each, with REPLIQ_RENDEZVOUS and the job's token set.
#
#   -n, --ranks N   How many ranks each host has. By default one for each GPU.
#   --nodes N       How many hosts there are. By default 1, or as many as srun has started it on.
#   --node I        Which of those this is, from 0.
set -euo pipefail

say() { printf 'repliq-run: %s\n' "$1" >&2; }
refuse() { say "$1" && exit 2; }

ranks=
nodes=${SLURM_STEP_NUM_TASKS:-1}
node=${SLURM_PROCID:-0}
while [[ ${1:-} == -* ]]; do
  case $1 in
    -h | --help) sed -n '2,/^set /s/^# \?//p' "$0" && exit ;;
    --) shift && break ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    -n | --ranks) ranks=${2:-} ;;
    --nodes) nodes=${2:-} ;;
    --node) node=${2:-} ;;
    *) refuse "unknown option ${1@Q}; see repliq-run --survive --help" ;;
  esac
  [[ ${2:-} =~ ^[1-9][0-9]{0,6}$ || $1${2:-} == --node0 ]] || refuse "$1 needs a positive number"
  shift 2
done
[[ $# -gt 0 ]] || refuse "no program was given; see repliq-run --survive --help"
type -P -- "$1" >/dev/null || { say "there is no program ${1@Q}" && exit 127; }
((node < nodes)) || refuse "there is no node $node among $nodes"
if [[ -z $ranks ]]; then
  ranks=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
  IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES-}"
  [[ ! -v CUDA_VISIBLE_DEVICES ]] || ((ranks <= ${#visible[@]})) || ranks=${#visible[@]}
  ((ranks > 0)) || ranks=1
fi

if ((nodes == 1)); then
  # There are two, in case a frozen rank has one. They lie below the ports that Linux picks itself.
  port=$((10000 + SRANDOM % 22000))
  export REPLIQ_RENDEZVOUS=${REPLIQ_RENDEZVOUS:-127.0.0.1:$port,127.0.0.1:$((port + 1))}
  [[ -n ${REPLIQ_TOKEN_FILE:-} ]] || export REPLIQ_TOKEN=${REPLIQ_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')}
elif [[ -z ${REPLIQ_RENDEZVOUS:-} || -z ${REPLIQ_TOKEN:-}${REPLIQ_TOKEN_FILE:-} ]]; then
  refuse "a job on several hosts needs REPLIQ_RENDEZVOUS, and REPLIQ_TOKEN or REPLIQ_TOKEN_FILE"
fi
export REPLIQ_SURVIVE=1 WORLD_SIZE=$((nodes * ranks)) LOCAL_WORLD_SIZE=$ranks

program=("$@")
# By process id: the local rank. The rest is by local rank.
local_rank_of=()
started_at=()
is_replacement=()
early_failures=()
own_failure=()
has_succeeded=
is_ending=
status=1

# start LOCAL_RANK IS_REPLACEMENT
start() {
  RANK=$((node * ranks + $1)) LOCAL_RANK=$1 REPLIQ_REPLACEMENT=$2 "${program[@]}" &
  local_rank_of[$!]=$1 started_at[$1]=$SECONDS is_replacement[$1]=$2
}

# Says whether the rank, which has just ended with `status`, should be replaced.
judge() {
  local seat=$1 is_early=$((SECONDS - started_at[$1] < 120))
  if ((status == 0)); then
    has_succeeded=yes
    unset 'own_failure[seat]'
    return 1
  fi
  if ((status == 128 + 9 || status == 128 + 15)); then
    early_failures[seat]=0
  else
    early_failures[seat]=$((is_early ? ${early_failures[seat]:-0} + 1 : 1))
    # A replacement that fails at once may only have come after the job's end.
    ((is_early && is_replacement[seat])) || own_failure[seat]=$status
  fi
  [[ -z $has_succeeded$is_ending ]] && ((early_failures[seat] < 3 && (nodes > 1 || ${#local_rank_of[@]} > 0)))
}

trap 'is_ending=yes; kill -TERM "${!local_rank_of[@]}" 2>/dev/null || true' INT TERM
for ((seat = 0; seat < ranks; ++seat)); do start "$seat" "${REPLIQ_REPLACEMENT:-0}"; done
while ((${#local_rank_of[@]} > 0)); do
  wait -n -p pid && status=0 || status=$?
  if [[ -z ${pid:-} ]]; then
    # A signal has come, or the shell has taken note of an end already.
    for each in "${!local_rank_of[@]}"; do kill -0 "$each" 2>/dev/null || pid=$each; done
    [[ -n ${pid:-} ]] || continue
    wait "$pid" && status=0 || status=$?
  fi
  seat=${local_rank_of[pid]}
  unset 'local_rank_of[pid]'
  if judge "$seat"; then
    say "rank $((node * ranks + seat)) has ended with status $status, and is replaced"
    start "$seat" 1
  elif ((status != 0)); then
    say "rank $((node * ranks + seat)) has ended with status $status"
  fi
done
for status in "${own_failure[@]}"; do exit "$status"; done
[[ -n $has_succeeded ]] || exit "$status"
