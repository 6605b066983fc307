"""Reads the user's code without running it: hooks, programs, callables, and the modules that they import."""
