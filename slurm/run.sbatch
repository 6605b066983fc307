#!/bin/bash
# hpcbatch in a batch script of your own:
#
#   hpcbatch check --fetch    # finds mistakes now, and gets the model for nodes without a network
#   sbatch slurm/run.sbatch [JOB.yaml] [flags]
#
# The job gets every node and GPU below. Shortly before the time limit it saves its rows, and has Slurm start this
# whole script again, until the run is done. So make whatever else you put here safe to repeat.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --open-mode=append
set -euo pipefail  # What follows `run` then happens only when the run is done.

hpcbatch run "$@"
