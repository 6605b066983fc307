"""What runs under Ray: the driver, the prepare stage and the replicas. docs/architecture.md follows a row."""
