"""Dispatching fits and predictions to the CPU, a GPU or a Dask cluster."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np
from sklearn.utils import get_tags

from widemargin.engine.backends.cluster import Cluster, get_current_client, release_worker_thread
from widemargin.engine.backends.dask_rows import compute_inputs, is_dask, is_dask_frame
from widemargin.engine.backends.datasets import select_dataset
from widemargin.engine.backends.device import Device, find_device
from widemargin.engine.backends.sharded_matrix import ShardedMatrix
from widemargin.engine.runtime.arrays import Matrix
from widemargin.engine.runtime.extras import import_extra
from widemargin.estimators.validation import check_features, check_shard

Method = TypeVar("Method", bound=Callable[..., Any])


def get_device(estimator: Any) -> Device | None:
    name = _get_device_name(estimator)
    return None if name in ("cpu", "dask") else find_device(name)


def _get_device_name(estimator: Any) -> str:
    return str(getattr(estimator, "device", "cpu"))


@contextlib.contextmanager
def materialize_inputs(estimator: Any, X: Any, *vectors: Any) -> Iterator[list[Any]]:
    """Yield the arguments of a fit, with all Dask collections evaluated in one computation.

    The `vectors` are loaded into local memory. So is X, unless it can be sharded on the cluster.
    """
    requires_cluster = _get_device_name(estimator) == "dask"
    if not requires_cluster and not any(map(is_dask, (X, *vectors))):
        yield [X, *vectors]
        return
    with release_worker_thread():
        client = get_current_client(requires_cluster)
        if client is not None and is_dask(X) and _supports_shards(estimator):
            yield _shard_inputs(estimator, client, X, *vectors)
        else:
            yield compute_inputs(X, *vectors)


def _supports_shards(estimator: Any) -> bool:
    """Raw tables, custom kernels and GPUs require the rows in local memory."""
    input_tags = get_tags(estimator).input_tags
    has_custom_kernel = input_tags.pairwise or callable(getattr(estimator, "kernel", None))
    return not (input_tags.string or has_custom_kernel) and _get_device_name(estimator) in (
        "cpu",
        "dask",
    )


def _shard_inputs(estimator: Any, client: Any, X: Any, *vectors: Any) -> list[Any]:
    dummy_row = check_features(estimator, _make_dummy_row(X), reset=True)
    check_rows = functools.partial(check_shard, getattr(estimator, "feature_names_in_", None))
    cluster, local_vectors = Cluster.from_dask_rows(client, X, check_rows, *vectors)
    return [ShardedMatrix(cluster, dummy_row.shape[1], getattr(X, "columns", None)), *local_vectors]


def prepare_training_features(estimator: Any, X: Any, canonical: bool = True) -> Matrix:
    """Validate an X from `materialize_inputs`. With device="dask", shard a local X."""
    if select_dataset(X).cluster:
        check_features(estimator, _make_dummy_row(X), reset=True)
        return X
    X = check_features(estimator, X, reset=True, canonical=canonical)
    if _get_device_name(estimator) != "dask":
        return X
    return ShardedMatrix(Cluster.from_local_rows(get_current_client(True), X), X.shape[1])


def _make_dummy_row(X: Any) -> Any:
    """Return a row of zeros with the columns of X."""
    if getattr(X, "columns", None) is None:
        return np.zeros((1, *X.shape[1:]))
    import pandas

    return pandas.DataFrame(0.0, [0], X.columns)


def support_dask_input(method: Method) -> Method:
    """Decorate `method` to return a lazy Dask array, with the same row chunks, for Dask input."""

    @functools.wraps(method)
    def dispatch(model: Any, X: Any) -> Any:
        if not is_dask(X):
            return method(model, X)
        empty_result = method(model, _make_dummy_row(X))[:0]
        apply_method = functools.partial(_apply_to_block, method.__name__, empty_result)
        if is_dask_frame(X):
            return X.map_partitions(apply_method, _snapshot_model(model), meta=empty_result)
        blocks = X.rechunk({1: -1})
        return blocks.map_blocks(
            apply_method,
            _snapshot_model(model),
            meta=empty_result,
            dtype=empty_result.dtype,
            chunks=(blocks.chunks[0], *((size,) for size in empty_result.shape[1:])),
            drop_axis=[1] * (empty_result.ndim == 1),
        )

    return cast(Method, dispatch)


def _snapshot_model(model: Any) -> Any:
    """Return a delayed copy of `model`, which may be refitted before the result is computed."""
    return import_extra("dask", "dask").delayed(copy.deepcopy(model), traverse=False)


def _apply_to_block(method_name: str, empty_result: Any, block: Any, model: Any) -> Any:
    return getattr(model, method_name)(block) if block.shape[0] else empty_result


def predict_and_materialize(model: Any, X: Any, *vectors: Any) -> list[Any]:
    """Return the predictions for X, followed by the `vectors`, all in local memory."""
    if not any(map(is_dask, (X, *vectors))):
        return [model.predict(X), *vectors]
    with release_worker_thread():
        if not _supports_shards(model):
            X, *local_vectors = compute_inputs(X, *vectors)
            return [model.predict(X), *local_vectors]
        if not is_dask_frame(X):
            return compute_inputs(model.predict(X), *vectors)
        # A Series is evaluated in the same computation as the frame's other columns.
        empty_result = model.predict(_make_dummy_row(X))[:0]
        meta = (None, object if empty_result.dtype.kind in "SU" else empty_result.dtype)
        lazy_predictions = X.map_partitions(
            _predict_series, _snapshot_model(model), empty_result, meta=meta
        )
        predictions, *local_vectors = compute_inputs(lazy_predictions, *vectors)
        return [predictions.to_numpy(empty_result.dtype), *local_vectors]


def _predict_series(block: Any, model: Any, empty_result: Any) -> Any:
    import pandas

    return pandas.Series(_apply_to_block("predict", empty_result, block, model), block.index)
