"""What a job is: its settings, its layout, its plan and its results. No I/O but the job file."""
