"""A cache of the prediction model that detects edits of the fitted arrays, even in place.

Comparing the arrays before each prediction can cost as much as predicting a row. Therefore only the
arrays that have been read or assigned as attributes are compared, since no other can have changed.
The estimators' own code bypasses this tracking by using `__dict__`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.models.expansion import DecisionModel


class ModelCache:
    """The model, and a snapshot of each exposed array from when the model was built."""

    def __init__(
        self, exposed_names: Iterable[str] = (), model: DecisionModel | None = None
    ) -> None:
        self.snapshots: dict[str, list[bytearray]] = {name: [] for name in exposed_names}
        self._model = model

    def get_model(
        self, attributes: dict[str, Any], build_model: Callable[[], DecisionModel]
    ) -> DecisionModel:
        if self.snapshots:
            current = {name: _get_buffers(attributes[name]) for name in list(self.snapshots)}
            if self.snapshots != current:  # a bytearray on the left compares raw bytes
                self._model = build_model()
                self.snapshots |= {
                    name: list(map(bytearray, buffers)) for name, buffers in current.items()
                }
        if self._model is None:
            self._model = build_model()
        return self._model


def _get_buffers(value: Any) -> list[Any]:
    if sparse.issparse(value):
        value = value.tocsr()
        return [value.data.data, value.indices.data, value.indptr.data]
    return [np.ravel(value, "K").data]


class TrackedAttribute:
    """A descriptor that registers each access with the estimator's `_model_cache`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, estimator: Any, owner: type | None = None) -> Any:
        if estimator is None:
            return self
        if self._name not in (attributes := vars(estimator)):
            raise AttributeError(f"{type(estimator).__name__} has no {self._name} before a fit.")
        attributes["_model_cache"].snapshots.setdefault(self._name, [])
        return attributes[self._name]

    def __set__(self, estimator: Any, value: Any) -> None:
        """Replace the cache, because shallow copies of the estimator share the old one."""
        attributes = vars(estimator)
        exposed_names = attributes["_model_cache"].snapshots if "_model_cache" in attributes else ()
        attributes.update(
            {self._name: value, "_model_cache": ModelCache([*exposed_names, self._name])}
        )
