"""Splits the input into shards, and decides which columns the output has."""
