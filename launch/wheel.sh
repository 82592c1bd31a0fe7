#!/usr/bin/env bash
# Usage: wheel.sh [FOLDER]
#
# Builds a wheel for $PYTHON, or python3, into FOLDER, or dist. It installs without a compiler, and
# uses Open MPI, and CUDA with NCCL, where the machine has them. To build it takes all three,
# and the packages that setup.sh installs.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"${PYTHON:-python3}" -m venv "$work/tools"
export PATH=$work/tools/bin:$PATH
pip install --quiet auditwheel patchelf
pip wheel --quiet --wheel-dir "$work" --config-settings cmake.define.REPLIQ_WHEEL=ON "$root"
# This copies in the other libraries. A process can have only one of each of these.
auditwheel repair --exclude 'libmpi.so*' --exclude 'libcudart.so*' --exclude 'libnccl.so*' \
  --wheel-dir "${1:-$root/dist}" "$work"/repliq-*.whl
