"""Kernel values over dense and sparse rows: tiles, fused products and a cache."""
