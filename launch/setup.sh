#!/usr/bin/env bash
# Usage: setup.sh [TARGET...]
#
# Installs what is missing, and builds Release into build/: everything, or the given targets. The
# CUDA Toolkit and NCCL are used if they are there. With CI set, warnings are errors.
set -euo pipefail
cd "$(dirname "$0")/.."

launch/packages.sh g++ cmake ninja-build openmpi-bin libopenmpi-dev libspdlog-dev libfmt-dev \
  libhwy-dev rapidjson-dev libcli11-dev libasio-dev libssl-dev libflatbuffers-dev \
  flatbuffers-compiler libgtest-dev libgmock-dev libmimalloc-dev zlib1g-dev \
  libzstd-dev libopenblas-serial-dev

options=(${CI:+-DREPLIQ_WERROR=ON} ${WITH_PYTHON:+-DREPLIQ_PYTHON=ON "-DPython_EXECUTABLE=$WITH_PYTHON"})
if [[ ${#options[@]} -gt 0 || ! -f build/build.ninja ]]; then
  cmake --preset release "${options[@]}" >&2
fi
cmake --build build --parallel "$(nproc)" --target "${@:-all}" >&2
