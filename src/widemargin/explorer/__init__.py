"""A local web page for interactive exploration of points, kernels and margins."""

from widemargin.explorer.file_columns import read_table

__all__ = ["read_table"]
