"""Margins and explanations of a fitted model on given rows."""
