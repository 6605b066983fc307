"""The client of the container runtimes: Apptainer, Singularity and Pyxis."""
