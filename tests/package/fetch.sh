#!/usr/bin/env bash
# Usage: fetch.sh
#
# Builds an outside project that takes this repository's last commit by FetchContent, and runs it.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cmake -S "$root/tests/package" -B "$work/build" -G Ninja -DREPOSITORY="file://$root" \
  -DCOMMIT="$(git -C "$root" rev-parse HEAD)" -DEXAMPLE="$root/examples/02_checkpoint.cpp"
cmake --build "$work/build" --parallel "$(nproc)" --target outside
"$root/launch/local-mpirun.sh" -np 2 "$work/build/outside" "$work/model.safetensors"
test -s "$work/model.safetensors"
