#!/usr/bin/env bash
# Usage: lint.sh
#
# Checks the format and the code of all C++, shell and Python. Run launch/test.sh first: it makes
# the build that clang-tidy reads, and installs ruff and mypy.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/packages.sh git clang-format clang-tidy-22 shellcheck

sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

launch/layers.sh
sources '*.cpp' '*.hpp' '*.cu' | xargs -0 clang-format --dry-run --Werror
sources '*.sh' '*.sbatch' .ci/run | xargs -0 shellcheck
build/venv/bin/ruff check --quiet
build/venv/bin/ruff format --quiet --check
MYPYPATH=build/python build/venv/bin/mypy --cache-dir build/mypy --package repliq
# clang-tidy cannot parse this toolkit's device code, so .cu files hold little: what their threads
# do is in headers that the host compiles too.
# Templates are parsed when used, since one that RapidJSON never uses is ill-formed.
run-clang-tidy-22 -quiet -hide-progress -p build -j "$(nproc)" -extra-arg=-w \
  -extra-arg=-fdelayed-template-parsing \
  '^(?!.*/nanobind).*\.(cpp|cxx)$' 2>&1 |
  sed -E '/warnings? generated|^clang-tidy.* -quiet /d'
