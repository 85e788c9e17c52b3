"""Computing Dask arrays and DataFrames so that their rows stay matched.

A merge or a shuffle may give its rows in another order each time, so X and the values that go with
its rows must come out of one computation. Input for which they cannot is refused.
"""

import sys
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from widemargin.engine.backends.dask_shuffles import find_shuffles
from widemargin.engine.runtime.extras import import_extra

_PASS_COLUMNS_HINT = (
    "Pass columns of one Dask DataFrame, as in fit(frame[features], frame[target])."
)


def is_dask(X: Any) -> bool:
    return "dask" in sys.modules and type(X).__module__.startswith("dask")


def is_dask_frame(X: Any) -> bool:
    """Whether X is a Dask DataFrame or Series."""
    return hasattr(X, "to_dask_array")


def compute_inputs(X: Any, *vectors: Any) -> list[Any]:
    """Return the arguments in local memory. Arguments that are not Dask collections are
    unchanged."""
    values = [X, *vectors]
    if not any(map(is_dask, values)):
        return values
    values = _optimize_frames(values)
    results = _apply_jointly(import_extra("dask", "dask").compute, values)
    _check_row_order(values, list(map(_get_index, results)))
    return results


def persist_inputs(X: Any, *vectors: Any) -> list[Any]:
    """Return X as a persisted Dask array with known chunks, and `vectors` in local memory."""
    values = _optimize_frames(
        [_assign_new_keys(value) if is_dask(value) else value for value in (X, *vectors)]
    )
    persisted_X, *others = _apply_jointly(import_extra("dask", "dask").persist, values)
    local_vectors = [other.compute() if is_dask(other) else other for other in others]
    _check_row_order(values, list(map(_get_index, (persisted_X, *local_vectors))))
    if is_dask_frame(persisted_X):
        return [persisted_X.to_dask_array(lengths=True), *local_vectors]
    return [
        persisted_X.compute_chunk_sizes() if np.isnan(persisted_X.shape).any() else persisted_X,
        *local_vectors,
    ]


def _optimize_frames(values: list[Any]) -> list[Any]:
    """Replace the frames with their jointly optimised plans, which are the ones that will run.

    `dask.persist` needs this too: it keeps a frame's old partition count where the optimiser fuses
    partitions, as it does for Parquet files.
    """
    frames = [value for value in values if is_dask(value) and is_dask_frame(value)]
    if not frames:
        return values
    plans = iter(import_extra("dask.base", "dask").collections_to_expr(frames).optimize())
    return [type(v)(next(plans)) if is_dask(v) and is_dask_frame(v) else v for v in values]


def _assign_new_keys(collection: Any) -> Any:
    """Return `collection` under new keys, so that Dask reuses no result of an earlier
    computation."""
    apply = collection.map_partitions if is_dask_frame(collection) else collection.map_blocks
    return apply(_return_block, uuid.uuid4().hex)


def _return_block(block: Any, _: str) -> Any:
    return block


def _apply_jointly(action: Callable[..., Sequence[Any]], values: list[Any]) -> list[Any]:
    """Apply `action` to all frames, then to all arrays: Dask cannot share work between the two."""
    results = list(values)
    for select_frames in True, False:
        indices = [
            i
            for i, value in enumerate(values)
            if is_dask(value) and is_dask_frame(value) == select_frames
        ]
        for index, result in zip(indices, action(*(values[i] for i in indices)), strict=True):
            results[index] = result
    return results


def _get_index(value: Any) -> Any:
    """The row labels of a pandas or Dask frame, in local memory; otherwise None."""
    if not hasattr(value, "iloc") and not is_dask_frame(value):
        return None
    return value.index.compute() if is_dask(value) else value.index


def _check_row_order(values: list[Any], indexes: list[Any]) -> None:
    """Require that each vector has the row order of X, which is `values[0]`.

    Unique row labels decide that where both have them. Otherwise the two must have passed through
    the same shuffles, in the same computation.
    """
    X, X_index = values[0], indexes[0]
    for vector, index in zip(values[1:], indexes[1:], strict=True):
        if vector is None or np.isscalar(vector) or not (is_dask(X) or is_dask(vector)):
            continue
        if not _has_same_unique_labels(X_index, index):
            if _get_shuffle_ids(vector) != _get_shuffle_ids(X):
                raise ValueError(
                    "X and y (or sample_weight or groups) do not come from the same Dask shuffle, "
                    "so their rows may be in different orders: a merge, sort or shuffle runs again "
                    f"for each .values, to_dask_array() or compute(). {_PASS_COLUMNS_HINT}"
                )
        elif not X_index.equals(index):
            raise ValueError(
                "X and y (or sample_weight or groups) have the same index labels in different "
                "orders; dask.dataframe.from_pandas, for one, sorts by the index. "
                f"{_PASS_COLUMNS_HINT} To pair the rows by position, pass y as an array."
            )


def _has_same_unique_labels(first: Any, second: Any) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    return first.is_unique and (first.equals(second) or first.isin(second).all())


def _get_shuffle_ids(value: Any) -> set[tuple[bool, Hashable]]:
    """A frame and an array never share a shuffle, since they are computed separately."""
    return (
        {(is_dask_frame(value), name) for name in find_shuffles(value)} if is_dask(value) else set()
    )
