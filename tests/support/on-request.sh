#!/usr/bin/env bash
# Usage: on-request.sh COMMAND...
#
# Runs a slow test if EVERY_TEST is set, and otherwise tells CTest that it was skipped.
set -euo pipefail
if [[ -z ${EVERY_TEST:-} ]]; then
  echo "skipped: it is slow; set EVERY_TEST=1 to run it"
  exit 77
fi
exec "$@"
