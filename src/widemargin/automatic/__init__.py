"""The estimators that take a raw table and tune their own hyperparameters."""
