#!/usr/bin/env bash
# Usage: ordering-check.sh [--suites PATTERN] [PATTERN]
#
# Takes out each statement that orders GPU work, and checks that a test on the simulator then fails.
# The last PATTERN chooses statements by FILE:LINE, and the first chooses suites by name.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/python.sh
launch/setup.sh
exec build/venv/bin/python -B tests/ordering/check.py "$@"
