# A site with environment modules. Copy it to ~/.config/hpcbatch/site.yaml, and keep what holds for yours.
slurm:
  account: my-lab
  partition: gpu
  gpus_per_node: 4
  gpu_type: a100
  gpu_memory: 80                 # in GB, for `check` and tp: auto
  gpu_request: gres              # --gres=gpu:a100:4
  mem_per_gpu: 100G
  time: "12:00:00"
  sbatch_args: [--mail-type=FAIL]
node:
  setup:
    - module load cuda/12.8
  interface: ib0
  scratch: /local/$SLURM_JOB_ID
env:
  NCCL_IB_HCA: mlx5
