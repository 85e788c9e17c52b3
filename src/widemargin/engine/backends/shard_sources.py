"""The sources of the hosts' rows, initially and after a worker failure.

Host h has rows bounds[h] to bounds[h + 1]. The methods return futures.
"""

from collections.abc import Callable
from typing import Any

import joblib
import numpy as np
from scipy import sparse

from widemargin.engine.backends.sharded_matrix import stack_rows
from widemargin.engine.runtime.arrays import Matrix

# Validates a block of rows, given the index of its first row, and returns the converted block.
BlockValidator = Callable[[Any, int], Matrix]

# The timeout for scattering to a worker. The worker was just listed, so a delay means a failure.
SCATTER_TIMEOUT_SECONDS = 2


def get_affinity_options(address: str) -> dict[str, Any]:
    """Return task options that prefer the worker at `address`, but allow others if it is lost."""
    return {"workers": [address], "allow_other_workers": True, "pure": False}


def scatter_to_worker(client: Any, value: Any, address: str) -> Any:
    """Scatter `value` to the worker at `address`, and return its future."""
    return client.scatter([value], [address], hash=False, timeout=SCATTER_TIMEOUT_SECONDS)[0]


class LocalRows:
    def __init__(self, client: Any, X: Matrix, bounds: list[int]) -> None:
        self._client, self._X, self._bounds = client, X, bounds

    def send_shard(self, host: int, address: str) -> Any:
        return scatter_to_worker(
            self._client, self._X[self._bounds[host] : self._bounds[host + 1]], address
        )

    def send_full_matrix(self, address: str) -> Any:
        return scatter_to_worker(self._client, self._X, address)


class DaskRows:
    """Only the shards stay in memory. Dask recomputes a lost shard, which must have the same rows
    in the same order, since the labels are not recomputed."""

    def __init__(
        self,
        client: Any,
        X: Any,
        bounds: list[int],
        validate_block: BlockValidator,
        workers: list[str],
    ) -> None:
        self._client = client
        blocks = X.rechunk((tuple(np.diff(bounds).tolist()), -1)).to_delayed().ravel().tolist()
        self._shards = [
            client.submit(
                _validate_shard, block, validate_block, first_row, **get_affinity_options(address)
            )
            for block, first_row, address in zip(
                client.compute(blocks), bounds, workers, strict=False
            )
        ]
        self._digests = client.gather(client.map(_compute_digest, self._shards))

    def send_shard(self, host: int, address: str) -> Any:
        shard = self._shards[host], self._digests[host]
        return self._client.submit(_verify_digest, *shard, **get_affinity_options(address))

    def send_full_matrix(self, address: str) -> Any:
        return self._client.submit(
            _concatenate_shards, self._shards, self._digests, **get_affinity_options(address)
        )


def _validate_shard(block: Any, validate_block: BlockValidator, first_row: int) -> Matrix:
    rows = validate_block(block, first_row)
    return rows if sparse.issparse(rows) else np.ascontiguousarray(rows)


def _compute_digest(rows: Matrix) -> str:
    return joblib.hash((rows.data, rows.indices, rows.indptr) if sparse.issparse(rows) else rows)


def _verify_digest(rows: Matrix, digest: str) -> Matrix:
    if _compute_digest(rows) != digest:
        raise RuntimeError(
            "A worker was lost, and Dask computed its rows again with other values or in another "
            "order, so they no longer match their labels. Fit again, or first write the data to "
            "files, such as Parquet, and read it from there."
        )
    return rows


def _concatenate_shards(shards: list[Matrix], digests: list[str]) -> Matrix:
    parts = list(map(_verify_digest, shards, digests))
    return stack_rows(parts, np.arange(sum(part.shape[0] for part in parts)))
