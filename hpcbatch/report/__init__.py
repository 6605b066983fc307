"""Reading a run: its status, and its results as one file."""
