#!/usr/bin/env bash
# Usage: [BASE_IMAGE=NAME] image-check.sh [--cuda] [PYTEST_ARGUMENTS...]
#
# Builds the CPU image with buildah, and runs the Compose file's job across two containers from it.
# With --cuda it builds the CUDA image, and runs the doctor in it. Without BASE_IMAGE it bootstraps
# Debian 12, and for CUDA adds this machine's toolkit and NCCL, and so needs no registry. With it,
# BUILD_IMAGE names the image that has the compiler. Run it as root, after launch/test.sh.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/packages.sh buildah mmdebstrap docker-compose

selection="not cuda"
if [[ ${1:-} == --cuda ]]; then
  selection=cuda
  shift
fi

has_image() { buildah inspect --type image "$1" &>/dev/null; }

# derive IMAGE FROM PATH...: adds those parts of /usr/local/cuda, as NVIDIA's images have them.
derive() {
  local container folder
  container=$(buildah from --pull-never "$2")
  folder=$(buildah mount "$container")
  cp --recursive --dereference --parents "${@:3}" "$folder"
  echo /usr/local/cuda/lib64 >"$folder/etc/ld.so.conf.d/cuda.conf"
  ldconfig -r "$folder"
  buildah config --env PATH=/usr/local/cuda/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

if [[ -z ${BASE_IMAGE:-} ]]; then
  export BASE_IMAGE=localhost/repliq-base:12
  if ! has_image $BASE_IMAGE; then
    mmdebstrap --quiet --variant=apt bookworm build/base.tar
    container=$(buildah from scratch)
    buildah add --quiet "$container" build/base.tar / >/dev/null
    buildah commit --quiet --rm "$container" $BASE_IMAGE >/dev/null
    rm build/base.tar
  fi
  if [[ $selection == cuda ]]; then
    export BUILD_IMAGE=$BASE_IMAGE-cuda-devel
    cuda=/usr/local/cuda
    has_image $BASE_IMAGE-cuda || derive $BASE_IMAGE-cuda $BASE_IMAGE $cuda/lib64/lib{cudart,nccl}.so.*
    has_image $BUILD_IMAGE || derive $BUILD_IMAGE $BASE_IMAGE-cuda $cuda/{bin,include,nvvm} \
      $cuda/lib64/{libcudart.so,lib{cudadevrt,cudart_static,culibos}.a}
    BASE_IMAGE+=-cuda
  fi
fi
exec build/venv/bin/python -B -m pytest tests/cluster/test_containers.py -k "$selection" "$@"
