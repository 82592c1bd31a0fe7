#!/usr/bin/env bash
# Usage: gpu-pack.sh [PYTHON_VERSION]
#
# Packs launch/gpu-check.sh and all that it runs into build/gpu-check.tar.gz, of under 64 MiB. That
# works on a machine that has an NVIDIA driver and PyTorch for that Python (3.12 by default), but no
# MPI, compiler or network. There, run gpu-check/launch/gpu-check.sh. It needs Debian's Open MPI 4.
set -euo pipefail
cd "$(dirname "$0")/.."
python_version=${1:-3.12}
pack=build/gpu-check
programs=(repliq gpu_tests job_tests lazy_tests memory_tests training_tests regroup_tests
  shard_tests follow_tests surviving_trainer example_02_checkpoint example_06_cuda
  bench_gpu_steps bench_gpu_memory bench_gpu_transfers)

launch/python.sh
launch/packages.sh iproute2
if [[ ! -d build/tests/sim ]]; then
  echo "gpu-pack.sh needs the CUDA Toolkit and NCCL to build with" >&2
  exit 1
fi
launch/setup.sh repliq_cli portable_core "${programs[@]:1}"

# The shared libraries that the files need, less those that come with any machine that has PyTorch.
libraries_of() {
  ldd "$@" | awk '$2 == "=>" && $3 ~ /^\// { print $3 }' | sort -u |
    { grep -vE '/lib(c|m|dl|rt|pthread|util|stdc\+\+|gcc_s|ssl|crypto|cudart|nccl|repliq)\.so' || true; }
}

pack_repliq() {
  mkdir -p $pack/build/{bin,lib} $pack/site/repliq
  for program in "${programs[@]}"; do strip -o "$pack/build/bin/$program" "build/bin/$program"; done
  for library in build/lib/librepliq.so.?.?; do strip -o "$pack/$library" "$library"; done
  strip -o $pack/site/repliq/_core.abi3.so build/python/portable/_core.abi3.so
  cp python/repliq/*.py $pack/site/repliq
  cp --parents launch/{bench,gpu-check,gpus,local-mpirun,virtual-hosts}.sh launch/same_arrays.py \
    examples/07_data_parallel.py benchmarks/{gpu_training,results}.py tests/survive/*.py \
    tests/{conftest.py,pytest.ini,support/{checkpoints,processes}.py} tests/python/{gpu,ranks}/*.py $pack
}

pack_python_packages() {
  build/venv/bin/pip install --quiet --no-compile --target $pack/site --only-binary :all: \
    --python-version "$python_version" nanobind-backend mpi4py pytest pytest-timeout safetensors
  rm -rf "${pack:?}/site/bin" $pack/site/mpi4py/MPI.mpich.*
  echo "$python_version" >$pack/site/version
}

# Open MPI finds its files under OPAL_DESTDIR, at the paths that they have here.
pack_mpi() {
  local plugins pmix_plugins plugin core
  plugins=$(ompi_info --parsable --path pkglibdir | cut -d: -f3)
  pmix_plugins=$(dirname "$(readlink -f "$(libraries_of "$plugins"/mca_pmix_ext*.so | grep libpmix)")")/pmix
  mkdir -p $pack/mpi/{usr/bin,lib,pmix}
  cp "$(command -v mpirun)" "$(command -v orted)" "$(command -v ip)" $pack/mpi/usr/bin
  cp -rL --parents "$(ompi_info --parsable --path pkgdatadir | cut -d: -f3)" $pack/mpi
  core=$(libraries_of build/bin/repliq "$plugins"/mca_{pmix_ext*,coll_sm}.so)
  # A plugin that needs further libraries is for a network or a scheduler, which the check never uses.
  for plugin in "$plugins"/*.so "$pmix_plugins"/*.so; do
    if libraries_of "$plugin" | grep -qvxF "$core"; then continue; fi
    if [[ $plugin == "$plugins"/* ]]; then cp --parents "$plugin" $pack/mpi; else cp "$plugin" $pack/mpi/pmix; fi
  done
  { echo "$core" && libraries_of $pack/build/bin/* $pack/mpi/usr/bin/*; } | sort -u | xargs cp -t $pack/mpi/lib
}

rm -rf $pack
pack_repliq
pack_python_packages
pack_mpi

tar --directory build --create --gzip --file $pack.tar.gz gpu-check
mebibytes=$(du --apparent-size --block-size=1M $pack.tar.gz | cut -f1)
echo "$pack.tar.gz has $mebibytes MiB; unpack it beside the GPU, and run gpu-check/launch/gpu-check.sh"
((mebibytes < 64))
