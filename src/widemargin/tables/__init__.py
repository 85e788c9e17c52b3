"""Preprocessing: from the columns of a raw table to numeric features."""
