"""The run folder: the only source of truth. docs/run-folder.md describes its format."""
