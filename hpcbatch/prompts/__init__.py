"""Turns a row into a prompt."""
