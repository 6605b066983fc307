#!/bin/bash
# As run.sbatch, for a site or a habit that puts everything under srun:
#
#   sbatch slurm/run-srun.sbatch [JOB.yaml] [flags]
#
# The first task runs the job on all of this step's nodes, and the others leave at once.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --open-mode=append
set -euo pipefail

# Without --wait=0, some sites end a step soon after its first task has left.
srun --wait=0 hpcbatch run "$@"
