#!/usr/bin/env bash
# Usage: gpu-rehearse.sh [GPU_CHECK_ARGUMENTS...]
#
# Rehearses the packed GPU check without a GPU. It runs in a bare Debian 13 that has Python and NumPy,
# but no MPI and no network. The simulator lies where PyTorch would have put NCCL and the CUDA
# runtime, so steps that need hardware or PyTorch are skipped. Run it as root.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/packages.sh mmdebstrap debian-archive-keyring
launch/gpu-pack.sh 3.13
launch/setup.sh sim_cudart sim_nccl

bare=build/bare-machine
if [[ ! -x $bare/usr/bin/python3 ]]; then
  rm -rf $bare
  mmdebstrap --quiet --variant=essential --include=python3-numpy,mount trixie $bare
fi
libraries=$bare/usr/lib/python3/dist-packages/nvidia
install -D -t $libraries/cuda_runtime/lib build/sim/libcudart.so.*
install -D -t $libraries/nccl/lib build/sim/libnccl.so.*
printf '#!/bin/sh\necho "GPU 0: simulated GPU"\n' | install /dev/stdin $bare/usr/bin/nvidia-smi
echo "127.0.0.1 localhost" >$bare/etc/hosts
rm -rf $bare/gpu-check
cp -r build/gpu-check $bare/

# A process whose root was set by chroot could not make the user namespaces that one step needs.
# shellcheck disable=SC2016 # The inner shell expands them.
exec unshare --mount --net --pid --fork --kill-child sh -ec '
  ip link set lo up
  mount --bind "$0" "$0"
  cd "$0"
  mount -t proc proc proc
  mount --rbind /dev dev
  mount --rbind /sys sys
  mount -t tmpfs tmpfs tmp
  pivot_root . mnt
  umount --lazy /mnt
  exec env -i PATH=/usr/bin:/usr/sbin SIM_GPUS=1 /gpu-check/launch/gpu-check.sh "$@"' "$PWD/$bare" "$@"
