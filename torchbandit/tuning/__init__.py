"""Optimise a function in one call: `minimize`, `maximize` and `optimize`."""
