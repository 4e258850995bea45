"""Chooses a strategy for every node."""
