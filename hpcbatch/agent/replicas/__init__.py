"""How the agent starts, watches and restarts the replicas of its node."""
