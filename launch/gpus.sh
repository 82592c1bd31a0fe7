#!/usr/bin/env bash
# Prints the number of GPUs that CUDA would let a process see.
set -euo pipefail
count=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
if [[ -v CUDA_VISIBLE_DEVICES ]]; then
  IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
  ((count <= ${#visible[@]})) || count=${#visible[@]}
fi
echo "$count"
