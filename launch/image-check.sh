#!/usr/bin/env bash
# Usage: [BASE_IMAGE=NAME] image-check.sh
#
# Builds the CPU image with buildah, and runs the Compose file's job across two containers from it.
# Without BASE_IMAGE it bootstraps Debian 12, and so needs no registry. Run it as root, after
# launch/test.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/packages.sh buildah mmdebstrap docker-compose

if [[ -z ${BASE_IMAGE:-} ]]; then
  export BASE_IMAGE=localhost/repliq-base:12
  if ! buildah inspect --type image $BASE_IMAGE &>/dev/null; then
    mmdebstrap --quiet --variant=apt bookworm build/base.tar
    container=$(buildah from scratch)
    buildah add --quiet "$container" build/base.tar / >/dev/null
    buildah commit --quiet --rm "$container" $BASE_IMAGE >/dev/null
    rm build/base.tar
  fi
fi
exec build/venv/bin/python -B -m pytest tests/cluster/test_containers.py "$@"
