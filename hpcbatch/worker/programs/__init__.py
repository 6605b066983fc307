"""Runs a user's program for each row: the pool in the replica, and the processes that hold the user's code."""
