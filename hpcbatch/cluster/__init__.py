"""Ray's life on one node, and what the node has to offer."""
