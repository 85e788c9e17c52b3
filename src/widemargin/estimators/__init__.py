"""The scikit-learn estimators: parameters, input validation and fitted attributes."""
