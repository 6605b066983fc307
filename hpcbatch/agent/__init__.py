"""The agent: one process on each node. It takes Slurm's signals and supervises Ray, which it never imports."""
