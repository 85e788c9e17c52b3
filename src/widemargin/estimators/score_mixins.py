"""scikit-learn's mixins, with a `score` that also takes Dask arrays and DataFrames."""

from typing import Any

from sklearn import base

from widemargin.estimators.dispatch import predict_and_materialize


class ClassifierMixin(base.ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of ``predict(X)``."""
        from sklearn.metrics import accuracy_score

        predictions, y, sample_weight = predict_and_materialize(self, X, y, sample_weight)
        return accuracy_score(y, predictions, sample_weight=sample_weight)


class RegressorMixin(base.RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R^2 of ``predict(X)``."""
        from sklearn.metrics import r2_score

        predictions, y, sample_weight = predict_and_materialize(self, X, y, sample_weight)
        return r2_score(y, predictions, sample_weight=sample_weight)
