#!/bin/bash
# One run as a job array, whose tasks start whenever a node is free:
#
#   hpcbatch check --fetch    # finds mistakes now, and gets the model for nodes without a network
#   sbatch --array=0-15 slurm/array.sbatch [JOB.yaml] [flags]
#
# Each task begins with its own share of the shards, and then takes from the others'. So the run finishes even if
# only one task ever starts, and a task that starts after that leaves at once. Each continues past its time limit.
#SBATCH --array=0-2
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --open-mode=append
set -euo pipefail

hpcbatch run "$@"  # It reads its place from the array's variables.
