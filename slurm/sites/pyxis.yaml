# A site with Pyxis and Enroot. Once, where there is a network: hpcbatch extend-image
slurm:
  account: my-lab
  gpus_per_node: 8
  sbatch_args: [--exclusive]
container:
  runtime: pyxis
  image: ~/images/vllm.sqsh
  args: [--no-container-remap-root]
