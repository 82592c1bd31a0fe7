#!/usr/bin/env bash
# Usage: python.sh [ARGUMENTS...]
#
# Makes build/venv, with PyTorch and the tools of the tests, and builds the Python package for it.
# With arguments, it then runs that Python, in which repliq is the one from this tree.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tools=$root/build/venv

"$root/launch/packages.sh" python3-venv python3-dev
if ! cmp -s "$root/tests/requirements.txt" "$tools/requirements.txt"; then
  python3 -m venv "$tools"
  # pip mostly waits for the network and the disk, so the library is built meanwhile.
  "$tools/bin/pip" install --quiet --no-compile --requirement "$root/tests/requirements.txt" >&2 &
  "$root/launch/setup.sh" repliq
  wait $!
  cp "$root/tests/requirements.txt" "$tools/"
fi
WITH_PYTHON=$tools/bin/python "$root/launch/setup.sh" _core_stub
echo "$root/build/python" >"$("$tools/bin/python" -c 'import site; print(site.getsitepackages()[0])')/repliq.pth"
[[ $# -eq 0 ]] || exec "$tools/bin/python" "$@"
