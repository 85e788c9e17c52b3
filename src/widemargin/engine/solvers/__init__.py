"""Solvers of the kernel dual problem, and their interface."""
