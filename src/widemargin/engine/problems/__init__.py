"""The dual problem as data, its builders and its optimality measures."""
