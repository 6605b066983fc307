# A site with a read-only vLLM image. Once, where there is a network: hpcbatch extend-image
slurm:
  account: my-lab
  gpus_per_node: 8
container:
  image: ~/images/vllm.sif       # for CUDA or ROCm: the node's GPUs decide between --nv and --rocm
  binds: [/scratch]              # the job's own folders are bound without being named
