"""What a node has, and the processes that run on it: GPUs, CPUs, memory, disks, the network and logs."""
