"""The checks that a job passes before it is queued."""
