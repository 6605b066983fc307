"""What a node runs for `hpcbatch exec` and `hpcbatch doctor --nodes`."""
