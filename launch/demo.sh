#!/usr/bin/env bash
# Usage: demo.sh [CHECKPOINT]
#
# Builds repliq, and replicates a checkpoint on 4 ranks, each of which saves its replica under
# build/demo/. Without an argument it makes a small checkpoint of its own.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/setup.sh" repliq_cli example_02_checkpoint

out=$root/build/demo
checkpoint=${1:-$out/model.safetensors}
if [[ $# -eq 0 ]]; then
  "$root/launch/local-mpirun.sh" -np 1 "$root/build/bin/example_02_checkpoint" "$checkpoint" >/dev/null
fi
exec "$root/launch/local-mpirun.sh" -np 4 "$root/build/bin/repliq" replicate \
  --save "$out/out-{rank}.safetensors" -- "$checkpoint"
