#!/usr/bin/env bash
# Usage: [VLLM_ENVIRONMENT=FOLDER] vllm-check.sh [PYTEST_ARGUMENTS...]
#
# Has real vLLM generate on the CPU from an FSDP2 trainer's weights, and compares its tokens with
# those of transformers. It installs vLLM, 9 GB, and this tree's package into an environment of
# their own. The servers run in a network namespace that has only a loopback.
set -euo pipefail
cd "$(dirname "$0")/.."
export VLLM_ENVIRONMENT=${VLLM_ENVIRONMENT:-$PWD/build/vllm}

if [[ -z ${ALREADY_BUILT:-} ]]; then
  launch/python.sh
  python3 -m venv "$VLLM_ENVIRONMENT"
  # From a copy, as setuptools leaves its build in the folder that it is given.
  cp --recursive tests/vllm/stand_ins "$VLLM_ENVIRONMENT/"
  "$VLLM_ENVIRONMENT/bin/pip" install --quiet vllm==0.36.0 "$VLLM_ENVIRONMENT/stand_ins" .
  build/venv/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' \
    --include '*.txt' --include model.safetensors
fi
export HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 PATH=$PATH:/usr/sbin
exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc \
  sh -c 'ip link set lo up && exec "$@"' - build/venv/bin/python -B -m pytest tests/vllm "$@"
