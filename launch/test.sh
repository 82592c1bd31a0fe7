#!/usr/bin/env bash
# Usage: test.sh [CTEST_ARGUMENTS...]
#
# Builds repliq, runs the tests that this machine can run, and says which it skipped and why.
# EVERY_TEST=1 adds the slow ones.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/python.sh
launch/setup.sh
launch/packages.sh git iproute2 util-linux mount hostname dataset-fashion-mnist

status=0
ctest --preset release --parallel 2 --no-tests=error "$@" || status=$?

echo "Skipped:"
awk '/^[0-9]+\/[0-9]+ Test: / { suite = $3 }
     /^skipped: |^SKIPPED / { sub(/^[a-zA-Z]+:? /, ""); print "  " suite ": " $0 }
     /: Skipped$/ { getline reason; getline; print "  " suite ": " $4 ": " reason }' \
  build/Testing/Temporary/LastTest.log
echo "  hardware: launch/gpu-check.sh runs the tests that need a real GPU"
exit $status
