"""Getting a job onto nodes, keeping it going, and knowing whether it still is."""
