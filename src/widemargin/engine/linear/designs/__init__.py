"""Products with the design matrix X, for each way of storing it."""
