"""Kernel products on a GPU."""
