#!/usr/bin/env bash
# Usage: repliq-run [OPTIONS] PROGRAM [ARGUMENTS...]
#
# Starts an MPI job on this host, on those of a hostfile, or in a Slurm allocation. It gives each
# rank its own share of its host's cores, and forwards the REPLIQ_* and NCCL_* variables.
#
#   -n, --ranks N        By default every slot, or on this host alone one rank for each GPU. It may
#                        be more than there are slots.
#   --ranks-per-node N   That many on each host, whatever its slots.
#   --hostfile FILE      A host on each line, with an optional slots=N.
#   --interface NAME     The network for MPI and NCCL, such as eth0.
#   --no-binding         Lets every rank use all the cores.
#   -x NAME[=VALUE]      Forwards one more variable.
#   --mca NAME VALUE     Sets a parameter of Open MPI.
#
# With --survive as its first argument, it starts a job that outlives lost ranks, without MPI. See
# repliq-run --survive --help.
set -euo pipefail

if [[ ${1:-} == --survive ]]; then
  self=$(readlink -f "$0")
  self=${self/%\/run.sh//supervise.sh}
  exec "${self/%repliq-run/repliq-supervise}" "${@:2}"
fi

usage() { sed -n '2,/^set /s/^# \?//p' "$0"; }

refuse() {
  printf 'repliq-run: %s\n' "$1" >&2
  exit "${2:-2}"
}

# Runs on each rank. Ranks get whole cores, in the order of NUMA nodes, as GPUs are numbered too.
# shellcheck disable=SC2317
start_rank() {
  local share='' bind=$1
  shift
  if [[ $bind == yes ]]; then
    share=$(lscpu --parse=NODE,CORE,CPU | grep -v '^#' | sort -t, -k1,1n -k2,2n |
      awk -F, -v allowed="$(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status)" \
        -v rank="$OMPI_COMM_WORLD_LOCAL_RANK" -v ranks="$OMPI_COMM_WORLD_LOCAL_SIZE" '
        BEGIN {
          for (i = split(allowed, ranges); i > 0; --i) {
            last = split(ranges[i], ends, "-")
            for (cpu = ends[1] + 0; cpu <= ends[last] + 0; ++cpu) usable[cpu]
          }
        }
        $3 in usable {
          if (!($2 in place)) place[$2] = cores++
          threads[place[$2]] = threads[place[$2]] "," $3
          ++count
        }
        END {
          if (cores < ranks || count < 2 * ranks) exit
          for (i = int(rank * cores / ranks); i < int((rank + 1) * cores / ranks); ++i)
            printf "%s", threads[i]
        }')
  fi
  [[ -z $share ]] || taskset --cpu-list --pid "${share#,}" $$ >/dev/null
  set -- "${@#=}"
  if ! type -P -- "$1" >/dev/null; then
    echo "repliq-run: there is no program ${1@Q} on $HOSTNAME" >&2
    exit 127
  fi
  exec -- "$@"
}

# Open MPI reads neither a byte order mark nor Windows' line ends. Leaves the copy on descriptor 3.
open_clean_hostfile() {
  local copy
  [[ -r $1 && ! -d $1 ]] || refuse "cannot read the hostfile ${1@Q}" 1
  copy=$(mktemp)
  exec 3<"$copy"
  head -c 16777217 -- "$1" >"$copy"
  rm "$copy"
  (($(stat -L -c %s /dev/fd/3) <= 16777216)) || refuse "the hostfile ${1@Q} is over 16 MiB" 1
  local text line
  ! LC_ALL=C grep -qaP '\x00' /dev/fd/3 || refuse "the hostfile ${1@Q} is not UTF-8; is it UTF-16?" 1
  text=$(LC_ALL=C sed $'1s/^\xef\xbb\xbf//; s/\r$//; s/\r/\\n/g' /dev/fd/3 | LC_ALL=C sed 's/#.*//')
  [[ $text == *[![:space:]]* ]] || refuse "the hostfile ${1@Q} names no host" 1
  if line=$(LC_ALL=C grep -anvE -m1 '^\s*(\^?([[:alnum:]_.@-]+|[0-9a-fA-F:]*:[0-9a-fA-F]*:[0-9a-fA-F]*)(\s+[a-z_-]+\s*=\s*\S+)*\s*)?$' <<<"$text"); then
    refuse "line ${line%%:*} of the hostfile ${1@Q} is not of the form HOST or HOST slots=N" 1
  fi
  printf '%s\n' "$text" >/dev/fd/3
}

options=(--bind-to none --oversubscribe)
assignments=()
bind=yes
counted=${SLURM_JOB_ID:-}
while [[ ${1:-} == -* ]]; do
  case $1 in
    -h | --help) usage && exit ;;
    --) shift && break ;;
    --no-binding) bind=no && shift && continue ;;
    --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
    --mca)
      [[ $# -ge 3 ]] || refuse "--mca needs a name and a value"
      options+=("${@:1:3}") && shift 3 && continue
      ;;
    -n | --ranks | --ranks-per-node | --hostfile | --interface | -x)
      [[ $# -ge 2 ]] || refuse "$1 needs a value"
      ;;
    *) refuse "unknown option ${1@Q}; see repliq-run --help" ;;
  esac
  [[ $1 != -n && $1 != --ranks* || $2 =~ ^[1-9][0-9]{0,6}$ ]] ||
    refuse "$1 needs a positive number, not ${2@Q}"
  case $1 in
    -n | --ranks) options+=(-np "$2") && counted=yes ;;
    --ranks-per-node) options+=(--map-by "ppr:$2:node") && counted=yes ;;
    --hostfile) open_clean_hostfile "$2" && options+=(--hostfile /dev/fd/3) && counted=yes ;;
    --interface)
      options+=(--mca btl_tcp_if_include "$2")
      # The daemons of Open MPI 4, and those of 5, which refuse to be kept to the loopback.
      export OMPI_MCA_oob_tcp_if_include=$2
      [[ $2 == lo ]] || export PRTE_MCA_prte_if_include=$2
      # NCCL takes no subnets.
      [[ $2 == */* ]] || export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-=$2}
      ;;
    -x)
      [[ ${2%%=*} =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || refuse "${2@Q} does not name a variable"
      assignments+=("$2")
      ;;
  esac
  shift 2
done
[[ $# -gt 0 ]] || refuse "no program was given; see repliq-run --help"

if [[ -z $counted ]]; then
  gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
    ((gpus <= ${#visible[@]})) || gpus=${#visible[@]}
  fi
  options+=(-np $((gpus > 0 ? gpus : 1)))
fi

# Once a rank has failed, mpirun waits a quarter of an hour for a host that is cut off. So it has to
# miss that host before the deadline, as it does by default after 480 s of repliq's 600.
timeout=${REPLIQ_TIMEOUT:-}
for assignment in "${assignments[@]}"; do
  [[ $assignment != REPLIQ_TIMEOUT=* ]] || timeout=${assignment#*=}
done
if [[ ${timeout,,} =~ ^\ *([0-9.][0-9.e+-]*)\ *(ms|s|m|min|h|)\ *$ ]]; then
  read -r period probes < <(awk -v number="${BASH_REMATCH[1]}" -v unit="${BASH_REMATCH[2]}" 'BEGIN {
    seconds = number * (unit == "ms" ? 0.001 : unit ~ /^m/ ? 60 : unit == "h" ? 3600 : 1)
    seconds = seconds < 3 ? 3 : seconds > 2e5 ? 2e5 : seconds
    period = seconds < 8 ? 1 : int(seconds / 8)
    print period, int(0.75 * seconds / period) - 1
  }')
  for name in {OMPI,PRTE}_MCA_oob_tcp_keepalive_{time="$period",intvl="$period",probes="$probes"}; do
    [[ -v ${name%=*} ]] || export "${name?}"
  done
fi

# NCCL_HOSTID is what tells hosts apart.
for name in $(compgen -e); do
  case $name in
    NCCL_HOSTID) ;;
    REPLIQ_* | NCCL_* | PATH | LD_LIBRARY_PATH) options+=(-x "$name") ;;
  esac
done
# The last of one name wins.
for assignment in "${assignments[@]}"; do options+=(-x "$assignment"); done

# Without the mark in front, mpirun would take an argument such as ":" or "--mca" for its own.
# Under sshd, bash would read ~/.bashrc, and so undo what was forwarded.
exec mpirun "${options[@]}" bash --norc -c "$(declare -f start_rank); start_rank \"\$@\"" repliq-run \
  "$bind" "${@/#/=}"
