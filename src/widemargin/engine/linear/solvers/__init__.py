"""Optimisation algorithms for linear models, one per file."""
