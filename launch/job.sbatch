#!/usr/bin/env bash
# Usage: [LAUNCHER=repliq-run] sbatch [SBATCH_OPTIONS] job.sbatch PROGRAM [ARGUMENTS...]
#
# Runs PROGRAM on every task, through srun or else through LAUNCHER, which uses mpirun. For GPUs:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 job.sbatch ./train
#
# sbatch itself drops an argument that is a bare ":".
#
#SBATCH --job-name=repliq
#SBATCH --output=%x-%j.out
set -euo pipefail

if [[ $# -eq 0 ]]; then
  sed -n '2,8s/^# \?//p' "$0" >&2
  exit 2
fi
[[ -z ${LAUNCHER:-} ]] || exec "$LAUNCHER" -- "$@"

# Without --kill-on-bad-exit, the others would outlive a rank that has died, until their deadline.
# Some versions of srun do not inherit --cpus-per-task.
exec srun --mpi=pmix --kill-on-bad-exit=1 \
  ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} -- "$@"
