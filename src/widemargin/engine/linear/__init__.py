"""The linear engine: design matrices, primal problems and their solvers."""
