#!/usr/bin/env bash
# Usage: coverage.sh
#
# Prints the lines of the CUDA backend and the NCCL transport that the C++ suites leave out when
# they run on the simulator.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh repliq
launch/packages.sh gcovr iproute2

cmake --preset coverage >&2
cmake --build build-coverage --parallel "$(nproc)" --target asan_suites >&2
find build-coverage -name '*.gcda' -delete
ctest --test-dir build-coverage --tests-regex '^sim' --exclude-regex bench --no-tests=error \
  --output-on-failure --parallel 2 >&2
gcovr --object-directory build-coverage build-coverage/src --filter src/device/cuda \
  --filter src/group/nccl --gcov-ignore-parse-errors
