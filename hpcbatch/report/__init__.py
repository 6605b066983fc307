"""Reading a run: its status, what went wrong, its logs, and its results."""
