#!/usr/bin/env bash
# Usage: check.sh BUILD_FOLDER
#
# Installs repliq, moves the prefix, builds an outside project against it, and runs that.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake --install "$1" --prefix "$work/installed"
prefix="$work/moved prefix"
mv "$work/installed" "$prefix"
if find "$prefix" -name 'libcudart*' -o -name 'libnccl*' | grep .; then
  echo "the simulator must not be installed" >&2
  exit 1
fi

cmake -S "$root/tests/package" -B "$work/build" -G Ninja -DCMAKE_PREFIX_PATH="$prefix" \
  -DEXAMPLE="$root/examples/02_checkpoint.cpp"
cmake --build "$work/build"
"$root/launch/local-mpirun.sh" -np 2 "$work/build/outside" "$work/model.safetensors"
"$root/launch/local-mpirun.sh" -np 2 "$prefix/bin/repliq" replicate "$work/model.safetensors" |
  grep '32 arrays'
