"""Pseudo-experiments: where they come from, and their limits, many to a compiled call."""
