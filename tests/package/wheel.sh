#!/usr/bin/env bash
# Usage: wheel.sh [WHEEL]
#
# Tries the wheel, which it builds if none is given: in a root file system that has nothing but
# Python and the C and C++ libraries, and then on this machine with mpirun and on the simulator.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[[ $# -gt 0 ]] || { "$root/launch/wheel.sh" "$work" && set -- "$work"/repliq-*.whl; }
python=$(python3 -c 'import os, sys; print(os.path.realpath(sys.executable))')
modules=$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')

bare=$work/bare
mkdir -p "$bare"/{proc,dev,tmp}
python3 -m pip install --quiet --no-index --target "$bare/site" "$1"
cp "$root/tests/package/wheel_check.py" "$bare/site"
tar --create --exclude site-packages --exclude test "$modules" 2>/dev/null | tar --extract -C "$bare"
needed=$(ldd "$python" "$modules"/lib-dynload/{_ctypes,binascii,math,_json}*.so 2>/dev/null |
  awk '/=>/ { print $3 } /ld-linux/ { print $1 }' || true)
for file in "$python" $needed "$(c++ -print-file-name=libstdc++.so.6)" "$(c++ -print-file-name=libgcc_s.so.1)"; do
  [[ $file != */gcc/* ]] || file=$(realpath -s "$(dirname "$(realpath "$file")")/$(basename "$file")")
  install -D "$file" "$bare$file"
done

# shellcheck disable=SC2016 # The inner shell expands them.
unshare --map-root-user --mount --net bash -euc '
  ip link set lo up
  mount --rbind /proc "$0/proc" && mount --rbind /dev "$0/dev"
  run() { env -i PYTHONPATH=/site "$@" "$(command -v chroot)" "$0" "$python" -m wheel_check plain; }
  python=$1
  run EXPECTED=1
  job=(EXPECTED=2 REPLIQ_RENDEZVOUS=127.0.0.1:7000 REPLIQ_TOKEN=for-this-test WORLD_SIZE=2)
  run "${job[@]}" RANK=1 &
  run "${job[@]}" RANK=0
  wait $!' "$bare" "$python"

cd "$work"
export PYTHONPATH=$bare/site EXPECTED=2 REPLIQ_TIMEOUT=60
"$root/launch/local-mpirun.sh" -np 2 env REPLIQ_DEVICES=host python3 -m wheel_check MPI
"$root/launch/local-mpirun.sh" -np 2 env LD_LIBRARY_PATH="$root/build/sim" SIM_GPUS=2 python3 -m wheel_check NCCL
