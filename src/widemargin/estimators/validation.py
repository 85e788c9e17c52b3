"""Validating features, targets and weights. Common inputs bypass scikit-learn's slower checks."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from widemargin.engine.backends.device import to_host
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches

# One-vs-one needs k (k - 1) / 2 models, and more classes nearly always indicate a numeric target.
MAX_CLASSES = 2_000
MAX_FEATURES = 2**31 - 1  # column indices are int32
NUMERIC_TYPE_CODES = "fdbBhHiIlLqQ"


def check_features(estimator: Any, X: Any, *, reset: bool, canonical: bool = True) -> Matrix:
    """Return X as a finite 2D array of any real dtype, or a CSR matrix, without modifying X.

    With `canonical`, each row's column indices are sorted and distinct. Linear models do not need
    this.
    """
    array, names = (X, None) if type(X) is np.ndarray else _unwrap_container(X)
    fitted_names = getattr(estimator, "feature_names_in_", None)
    has_fitted_names = names == (None if fitted_names is None else fitted_names.tolist())
    skips_conversion = _is_native_matrix(array, canonical)
    if skips_conversion and reset:
        X, estimator.n_features_in_ = array, array.shape[1]
        vars(estimator).pop("feature_names_in_", None)
        if names is not None:
            estimator.feature_names_in_ = np.array(names, object)
    elif skips_conversion and array.shape[1] == estimator.n_features_in_ and has_fitted_names:
        X = array
    else:
        X = _convert_features(estimator, array if names is None else X, reset)
    _require_finite(X, getattr(estimator, "feature_names_in_", None))
    return X


def check_shard(names: Any, X: Any, first_row: int) -> Matrix:
    """Like `check_features`, for a shard of rows whose columns have been validated."""
    X = X if _is_native_matrix(X) else _convert_features(BaseEstimator(), X, reset=True)
    _require_finite(X, names, first_row)
    return X


def _unwrap_container(X: Any) -> tuple[Any, list[str] | None]:
    """Return the underlying array and any column names, if X is a common numeric container."""
    if isinstance(X, np.memmap):
        return np.asarray(X), None
    if type(X) in (sparse.csr_array, sparse.csr_matrix):
        return sparse.csr_array(X), None
    if type(X) is not getattr(sys.modules.get("pandas"), "DataFrame", None):
        return to_host(X), None
    names = X.columns.tolist()
    is_named = set(map(type, names)) == {str} and len(set(names)) == len(names)
    is_numeric = all(
        isinstance(dtype, np.dtype) and dtype.char in NUMERIC_TYPE_CODES
        for dtype in set(X.dtypes.tolist())
    )
    return (X.to_numpy(), names) if is_named and is_numeric else (X, None)


def _is_native_matrix(X: Any, canonical: bool = True) -> bool:
    if type(X) is np.ndarray:
        return (
            X.ndim == 2 and X.size > 0 and X.dtype.char in NUMERIC_TYPE_CODES and X.dtype.isnative
        )
    return (
        type(X) is sparse.csr_array
        and X.dtype in (np.float32, np.float64)
        and _is_valid_csr(X, canonical)
    )


def _is_valid_csr(X: Any, canonical: bool) -> bool:
    """Whether the CSR matrix X is nonempty, with indices in range, and sorted if `canonical`."""
    row_starts, columns = X.indptr, X.indices
    if not (X.ndim == 2 and X.shape[1] <= MAX_FEATURES and 0 < row_starts[-1] == len(columns)):
        return False
    if (row_starts[1:] < row_starts[:-1]).any() or columns.view(
        f"u{columns.itemsize}"
    ).max() >= X.shape[1]:
        return False
    if not canonical:
        return True
    is_increasing = np.empty(len(columns) + 1, bool)
    np.greater(columns[1:], columns[:-1], out=is_increasing[1:-1])
    is_increasing[row_starts] = True
    return bool(is_increasing.all())


def require_feature_limit(n_features: int) -> None:
    if n_features > MAX_FEATURES:
        raise ValueError(f"X has {n_features:,} features; the limit is {MAX_FEATURES:,}.")


def _convert_features(estimator: Any, X: Any, reset: bool) -> Matrix:
    if sparse.issparse(X):
        require_feature_limit(X.shape[-1])
    options = {
        "accept_sparse": "csr",
        "dtype": [np.float64, np.float32],
        "ensure_all_finite": False,
    }
    try:
        X = validate_data(estimator, X, reset=reset, **options)
    except ValueError as error:
        if "could not convert string" in str(error) and (message := _describe_text_element(X)):
            raise ValueError(message) from error
        raise
    if sparse.issparse(X):
        # Compiled code trusts the indices. The check may rebind attributes, hence the new object.
        X = sparse.csr_array(X)
        X.check_format(full_check=True)
        if not X.has_canonical_format:
            X = X.astype(np.float64, copy=True)
            X.sum_duplicates()
    return X


def _describe_text_element(X: Any) -> str | None:
    elements = np.asarray(X, dtype=object)
    for (row, column), element in np.ndenumerate(
        elements if elements.ndim == 2 else np.empty((0, 0))
    ):
        try:
            float(element if isinstance(element, str | bytes) else 0)
        except ValueError:
            location = _format_location(row, column, getattr(X, "columns", None))
            return f"could not convert string to float: X holds the text {element!r} at {location}."
    return None


def _require_finite(X: Matrix, names: Any, first_row: int = 0) -> None:
    elements = X if isinstance(X, np.ndarray) else X.data[: X.nnz, None]
    if elements.dtype.kind != "f" or (elements.size <= 1024 and np.isfinite(elements).all()):
        return
    for batch in make_batches(len(elements), (1 << 18) // elements.shape[1]):
        if not (is_finite := np.isfinite(elements[batch])).all():
            row, column = np.argwhere(~is_finite)[0] + [batch.start, 0]
            description = _format_non_finite(elements[row, column])
            if elements is not X:
                row, column = np.searchsorted(X.indptr, row, "right") - 1, X.indices[row]
            location = _format_location(first_row + row, column, names)
            raise ValueError(
                f"Input X contains {description} at {location}. Impute or drop these values first."
            )


def _format_non_finite(value: float) -> str:
    return "NaN" if np.isnan(value) else "infinity"


def _format_location(row: int, column: int, names: Any) -> str:
    return f"row {row}, column {column if names is None else repr(names[column])}"


def _require_finite_vector(name: str, values: Array) -> None:
    if not (is_finite := np.isfinite(values)).all():
        row = is_finite.argmin()
        raise ValueError(f"Input {name} contains {_format_non_finite(values[row])} at row {row}.")


def _check_vector(estimator: Any, y: Any, n_rows: int) -> Array:
    if y is None:
        name = type(estimator).__name__
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    if not (type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "fiubU"):
        y = column_or_1d(to_host(y), warn=True)
    if len(y) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: X has {n_rows} rows, "
            f"but y has {len(y)}."
        )
    if y.dtype.kind == "f":
        _require_finite_vector("y", y)
    return y


def check_targets(estimator: Any, y: Any, n_rows: int) -> Array:
    """Return y as finite float64 regression targets."""
    y = _check_vector(estimator, y, n_rows).astype(np.float64, copy=False)
    _require_finite_vector("y", y)
    return y


def check_labels(estimator: Any, y: Any, n_rows: int) -> tuple[Array, Array]:
    """Return the sorted classes, and the class index of each row."""
    y = _check_vector(estimator, y, n_rows)
    if y.dtype.kind == "O":
        import pandas

        if (is_missing := pandas.isna(y)).any():
            raise ValueError(
                f"Input y contains NaN: the label at row {is_missing.argmax()} is missing."
            )
    if y.dtype.kind not in "iubUf":
        check_classification_targets(y)
    classes = np.unique(y)
    if y.dtype.kind == "f" and any(label % 1 for label in classes.tolist()):
        check_classification_targets(y)
    if len(classes) < 2:
        raise ValueError(
            "The number of classes has to be greater than one; got 1 class: "
            f"every label is {to_label_list(classes)[0]!r}."
        )
    if len(classes) > MAX_CLASSES:
        raise ValueError(
            f"y has {len(classes):,} classes; the limit is {MAX_CLASSES:,}. "
            "If y is a numeric target, use a regressor such as SVR."
        )
    return classes, classes.searchsorted(y)


def to_label_list(labels: Array) -> list[Any]:
    """Return `labels` as Python objects. `tolist` alone turns nanosecond times into integers."""
    if labels.dtype.kind not in "Mm" or np.datetime_data(labels.dtype)[0] != "ns":
        return labels.tolist()
    import pandas

    return pandas.Index(labels).tolist()


def check_weights(sample_weight: Any, n_rows: int) -> Array:
    """Return finite weights, not all zero. As in scikit-learn, a negative weight becomes 0."""
    if sample_weight is None:
        return np.ones(n_rows)
    if np.isscalar(sample_weight):
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(
        to_host(sample_weight), ensure_2d=False, dtype=np.float64, ensure_all_finite=False
    )
    if weights.shape != (n_rows,):
        raise ValueError(
            f"sample_weight and X have incompatible shapes: X has {n_rows} rows, but "
            f"sample_weight has shape {weights.shape}."
        )
    _require_finite_vector("sample_weight", weights)
    if not (weights > 0).any():
        raise ValueError(
            "Invalid input - all samples have zero or negative weights: at least one sample "
            "weight must be above zero."
        )
    return np.maximum(weights, 0)


def compute_class_weights(
    class_weight: Any,
    classes: Array,
    labels: Array,
    weights: Array,
    error_prefix: str = "Invalid input",
) -> Array:
    """Return one weight per class. At least two classes must have a positive total weight."""
    totals = np.bincount(labels, weights, len(classes))
    if isinstance(class_weight, Mapping):
        result = _look_up_class_weights(class_weight, to_label_list(classes))
    elif class_weight == "balanced":
        is_present = totals > 0
        result = np.ones(len(classes))
        result[is_present] = totals.sum() / is_present.sum() / totals[is_present]
    else:
        result = np.ones(len(classes))
    if np.count_nonzero(totals * result) < 2:
        raise ValueError(
            f"{error_prefix} - all samples with positive weights belong to the same class."
        )
    return result


def _look_up_class_weights(class_weight: Mapping[Any, Any], classes: list[Any]) -> Array:
    missing_classes = [label for label in classes if label not in class_weight]
    if missing_classes and len(classes) - len(missing_classes) != len(
        class_weight
    ):  # a label is misspelled
        raise ValueError(f"The classes, {missing_classes}, are not in class_weight")
    result = np.array([class_weight.get(label, 1.0) for label in classes], np.float64)
    if not (np.isfinite(result) & (result >= 0)).all():
        raise ValueError(
            f"class_weight must hold finite weights of at least 0; got {class_weight}."
        )
    return result
