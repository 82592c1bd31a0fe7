#!/usr/bin/env bash
# Usage: local-mpirun.sh MPIRUN_ARGUMENTS...
#
# mpirun for tests, demos and benchmarks on one machine: any number of ranks on any number of
# cores, as any user, and with traffic on INTERFACE alone (the loopback by default).
set -euo pipefail
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# As a variable this is for Open MPI 4 alone. The mpirun of 5 refuses to be kept to the loopback.
export OMPI_MCA_oob_tcp_if_include=${INTERFACE:-lo}
exec mpirun --oversubscribe --bind-to none --mca mpi_yield_when_idle "${YIELD_WHEN_IDLE:-1}" \
  --mca btl_tcp_if_include "${INTERFACE:-lo}" "$@"
