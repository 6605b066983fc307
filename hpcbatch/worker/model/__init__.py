"""The model client: from a prompt to a request, through the engine, and to a sample."""
