"""Kernels, solvers and fitted models, on plain arrays."""
