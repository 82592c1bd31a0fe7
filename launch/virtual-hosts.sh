#!/usr/bin/env bash
# Usage: [LINK_RATE=1gbit] virtual-hosts.sh HOSTS RANKS_PER_HOST PROGRAM [ARGUMENTS...]
#
# Runs an MPI job across several hosts that are namespaces of this machine, joined by a bridge that
# leads nowhere else. Each has its own name, network and 64 MB /dev/shm. Needs no privileges, leaves
# nothing behind, and exits with 77 where the kernel does not allow it.
#
# With 0 ranks per host, PROGRAM runs once on host1, and `$AGENT HOST COMMAND` stands for ssh. With
# ALL_USERS=1 it may change user, which needs root.
set -euo pipefail
self=$(readlink -f "$0")
PATH=$PATH:/usr/sbin:/sbin
unset OMPI_MCA_plm # Some images set it to "isolated", which would start all ranks on host1.

# How mpirun starts its daemon on another host, in place of ssh.
enter_host() {
  while [[ $1 == -* ]]; do shift; done
  local host=$1
  shift
  TMPDIR=$HOSTS_DIR/$host exec nsenter -t "$(<"$HOSTS_DIR/$host/pid")" -n -u -i -m --wd="$PWD" sh -c "$*"
}

add_host() {
  local number=$1 host=host$1 pid
  mkdir "$HOSTS_DIR/$host"
  unshare -nuim sleep infinity &
  pid=$!
  echo "$pid" >"$HOSTS_DIR/$host/pid"
  until [[ $(<"/proc/$pid/comm") == sleep ]]; do sleep 0.01; done

  ip link add "port$number" type veth peer name eth0 netns "$pid"
  ip link set "port$number" master bridge0 up
  local inside=(nsenter -t "$pid" -n -u -i -m)
  "${inside[@]}" hostname "$host"
  "${inside[@]}" mount -t tmpfs -o size=64m tmpfs /dev/shm
  "${inside[@]}" mount --bind "$HOSTS_DIR/hosts" /etc/hosts
  "${inside[@]}" ip address add "10.77.0.$number/24" dev eth0
  "${inside[@]}" ip link set eth0 up
  "${inside[@]}" ip link set lo up
  if [[ -n ${LINK_RATE:-} ]]; then
    "${inside[@]}" tc qdisc add dev eth0 root tbf rate "$LINK_RATE" burst 512kb latency 20ms
  fi
}

run_job() {
  local hosts=$1 ranks_per_host=$2 slots=() number
  shift 2
  ip link add bridge0 type bridge
  ip link set bridge0 up
  echo "127.0.0.1 localhost" >"$HOSTS_DIR/hosts"
  for ((number = 1; number <= hosts; ++number)); do
    echo "10.77.0.$number host$number" >>"$HOSTS_DIR/hosts"
    slots+=("host$number:$ranks_per_host")
    add_host "$number"
  done
  # mpirun splits its agent's path at spaces.
  ln -s "$self" "$HOSTS_DIR/agent"
  if ((ranks_per_host > 0)); then
    set -- "${self%/*}/local-mpirun.sh" --mca plm_rsh_agent "$HOSTS_DIR/agent" \
      --mca plm_rsh_no_tree_spawn 1 --host "$(IFS=,; echo "${slots[*]}")" \
      -np $((hosts * ranks_per_host)) "$@"
  fi
  AGENT=$HOSTS_DIR/agent INTERFACE=eth0 TMPDIR=$HOSTS_DIR/host1 \
    nsenter -t "$(<"$HOSTS_DIR/host1/pid")" -n -u -i -m --wd="$PWD" "$@"
}

if [[ ${0##*/} == agent ]]; then
  enter_host "$@"
elif [[ ${1:-} == --inside ]]; then
  shift
  run_job "$@"
elif [[ $# -lt 3 ]]; then
  sed -n '2,9s/^# \?//p' "$self" >&2
  exit 2
else
  isolate=(setpriv --pdeathsig KILL unshare -nm --pid --fork --kill-child --mount-proc)
  [[ -n ${ALL_USERS:-} ]] || isolate+=(-Ur)
  if ! obstacle=$("${isolate[@]}" ip link add type veth 2>&1); then
    echo "skipped: cannot make network namespaces here: $obstacle"
    exit 77
  fi
  HOSTS_DIR=$(mktemp -d /tmp/repliq-hosts-XXXXXX)
  export HOSTS_DIR
  trap 'rm -rf "$HOSTS_DIR"' EXIT
  "${isolate[@]}" "$self" --inside "$@"
fi
