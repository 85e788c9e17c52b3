"""Fits models from data and parameters: class pairs, folds and the choice of solver."""
