"""Fitted models as plain arrays: decision values, votes and probabilities."""
