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
# A rank's file there is empty until it has made a context. Its last line is then "waiting" while the
# rank is outside the job, and "member" in it. Once all members have closed, it is "finished", or
# "unfinished" if rank 0 was lost just before.
seats=$(mktemp -d)
trap 'rm -rf "$seats"' EXIT
# By process id.
seat_of=()
# By seat, which is the local rank.
started_at=()
is_replacement=()
early_failures=()
has_begun=${REPLIQ_REPLACEMENT:-0}
is_over=
has_finished=
# When ranks that have not closed with the others are killed. One may be frozen.
grace_ends=
failure=
last_failure=1

start() {
  : >"$seats/$1"
  (
    trap - INT QUIT # The shell would have a process in the background ignore them.
    RANK=$((node * ranks + $1)) LOCAL_RANK=$1 REPLIQ_SEAT_FILE=$seats/$1 REPLIQ_REPLACEMENT=$has_begun \
      exec "${program[@]}"
  ) &
  seat_of[$!]=$1 started_at[$1]=$SECONDS is_replacement[$1]=$has_begun
}

state_of() { tail -n 1 "$seats/$1"; }

# end_ranks SIGNAL [STATES]: sends it to the ranks whose state matches.
end_ranks() {
  local pid
  for pid in "${!seat_of[@]}"; do
    [[ $(state_of "${seat_of[pid]}") =~ ${2:-.*} ]] || continue
    { kill "-$1" "$pid" && kill -CONT "$pid"; } 2>/dev/null || true
  done
}

# A rank that has begun the job with the others may not have said so yet.
has_members() {
  local seat
  for seat in "${seat_of[@]}"; do
    case $(state_of "$seat"),${is_replacement[seat]} in member,* | ,0) return 0 ;; esac
  done
  return 1
}

# note_end SEAT STATUS
note_end() {
  local seat=$1 status=$2 state name="rank $((node * ranks + $1))"
  state=$(state_of "$seat")
  [[ -z $state ]] || has_begun=1
  if [[ $state == *finished || ($status == 0 && -z $state && $has_begun == 0) ]]; then
    is_over=yes has_finished=yes
    [[ $state != unfinished ]] || failure=${failure:-1}
    [[ $status == 0 ]] || failure=$status
    [[ -n $state ]] || return 0
    end_ranks TERM '^(waiting)?$'
    grace_ends=${grace_ends:-$((SECONDS + 10))}
    return
  fi
  [[ $status == 0 || (-n $is_over && $state != member && $has_begun == 1) ]] || last_failure=$status
  if ((status == 128 + 9 || status == 128 + 15 || SECONDS - started_at[seat] >= 120)); then
    early_failures[seat]=0
  else
    early_failures[seat]=$((${early_failures[seat]:-0} + 1))
  fi
  if [[ $state == member && $nodes == 1 && -z $is_over ]] && ! has_members; then
    is_over=yes
    end_ranks TERM '^(waiting)?$'
  fi
  if [[ -z $is_over ]] && ((early_failures[seat] < 3)); then
    say "$name has ended with status $status, and is replaced"
    start "$seat"
  else
    say "$name has ended with status $status"
    # A rank that is given up on before the job has begun would keep the others waiting.
    if [[ $has_begun == 0 ]]; then
      is_over=yes failure=${failure:-$last_failure}
      end_ranks TERM
    fi
  fi
}

# A terminal sends its interrupt to the ranks itself.
trap 'is_over=yes; [[ -t 2 ]] || end_ranks INT' INT
trap 'is_over=yes; end_ranks TERM' TERM
for ((seat = 0; seat < ranks; ++seat)); do start "$seat"; done
while ((${#seat_of[@]} > 0)); do
  for pid in "${!seat_of[@]}"; do
    ! kill -0 "$pid" 2>/dev/null || continue
    wait "$pid" && status=0 || status=$?
    seat=${seat_of[pid]}
    unset 'seat_of[pid]'
    note_end "$seat" "$((status < 0 ? 1 : status))"
  done
  [[ -z $grace_ends ]] || ((SECONDS < grace_ends)) || end_ranks KILL '^(waiting|member)?$'
  sleep 0.05 || true
done
[[ -z $failure && -n $has_finished ]] || exit "${failure:-$last_failure}"
