"""Readers of data files, the model file format, and exporters to other formats."""
