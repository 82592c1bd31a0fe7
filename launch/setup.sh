#!/usr/bin/env bash
# Usage: setup.sh [TARGET...]
#
# Installs what is missing, and builds Release into build/: everything, or the given targets. The
# CUDA Toolkit and NCCL are used if they are there. With CI set, warnings are errors.
set -euo pipefail
cd "$(dirname "$0")/.."

launch/packages.sh g++ cmake ninja-build openmpi-bin libopenmpi-dev libspdlog-dev libfmt-dev \
  libhwy-dev rapidjson-dev libcli11-dev libgtest-dev libgmock-dev libmimalloc-dev zlib1g-dev \
  libopenblas-serial-dev

if [[ -n ${CI:-} ]]; then
  cmake --preset release -DREPLIQ_WERROR=ON >&2
elif [[ ! -f build/build.ninja ]]; then
  cmake --preset release >&2
fi
cmake --build build --parallel "$(nproc)" --target "${@:-all}" >&2
