#!/bin/bash
# Any Ray script, on a Ray cluster over this job's nodes:
#
#   sbatch slurm/exec.sbatch python script.py
#
# The script calls ray.init() with no arguments. Its exit code is the job's. It is not continued past the time limit.
# From a login node, `hpcbatch exec --nodes 2 -- python script.py` does the same with no script of yours.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00

exec hpcbatch exec -- "$@"
