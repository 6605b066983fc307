"""The client of Slurm: its commands, what a job asks for, and whether a job is still queued or running."""
