"""Migrating a model from an older format version to the current one, one version at a time.

A migration edits the `SavedObject` in place, and preserves the model's predictions. It uses the
class and attribute names of its own version, so it never has to change.
"""

import numpy as np

from widemargin.formats.model_files.saved_object import SavedObject
from widemargin.formats.model_files.table_migrations import (
    migrate_automatic_version_1,
    migrate_automatic_version_2,
)


def _migrate_version_1(model: SavedObject) -> None:
    for estimator in _list_estimators(model):
        if "dual_coef_" in estimator.fields:
            _add_fitted_kernel(estimator)
    if "preprocessor_" in model.fields:
        migrate_automatic_version_1(model)


def _migrate_version_2(model: SavedObject) -> None:
    for estimator in _list_estimators(model):
        _add_omitted_attributes(estimator)
        if estimator.class_name in ("NuSVC", "OneClassSVM"):
            _add_fitted_nu(estimator)
    if "preprocessor_" in model.fields:
        migrate_automatic_version_2(model)


def _list_estimators(model: SavedObject) -> list[SavedObject]:
    """Return `model` and the estimators nested in it."""
    estimators = [model]
    for attribute in {"estimator_", "best_estimator_"} & model.fields.keys():
        estimators += _list_estimators(model.fields[attribute])
    return estimators


def _add_fitted_kernel(estimator: SavedObject) -> None:
    """Version 1 predicts with the kernel parameters of the constructor, except for `gamma`."""
    parameters = estimator.parameters or {}
    estimator.fields |= {
        "_kernel": parameters["kernel"],
        "_coef0": float(parameters["coef0"]),
        "_degree": int(parameters["degree"]),
    }


def _add_omitted_attributes(estimator: SavedObject) -> None:
    """Version 2 omits these attributes from an imported model, and from a model of version 1,
    even when it saves that model again. With `_decision_weights=None`, a calibrated classifier
    predicts the most probable class, as in version 1."""
    if "probA_" in estimator.fields:
        estimator.fields.setdefault("_decision_weights", None)
    if "dual_coef_" in estimator.fields:
        estimator.fields = {"_shift": None, "_tie_breaks": None} | estimator.fields


def _add_fitted_nu(estimator: SavedObject) -> None:
    """Version 2 has no `nu_`. It never raised `nu`, so the fitted value is the requested one."""
    parameters = (estimator.parameters or {}) | estimator.fields.get("_objective", {})
    nu = float(parameters["nu"])
    pair_count = np.size(estimator.fields["intercept_"])
    estimator.fields["nu_"] = np.full(pair_count, nu) if estimator.class_name == "NuSVC" else nu


_MIGRATIONS = {1: _migrate_version_1, 2: _migrate_version_2}
FORMAT_VERSION = len(_MIGRATIONS) + 1


def migrate_model(model: SavedObject, version: int) -> None:
    for source_version in range(version, FORMAT_VERSION):
        _MIGRATIONS[source_version](model)
