"""Rows are paired with their own labels, or the input is refused. Here y equals column 0 of X."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from widemargin.engine.backends.dask_rows import compute_inputs

ROW_COUNT = 240
FEATURES = ["id", "a", "b", "c", "d", "group"]
LOOKUP = pd.DataFrame({"group": np.arange(20), "price": np.arange(20.0)})

SHUFFLES = {
    "shuffle": lambda frame: frame.shuffle("group"),
    "staged": lambda frame: frame.shuffle("group", shuffle_method="tasks", max_branch=2),
    "merge": lambda frame: frame.merge(dd.from_pandas(LOOKUP, 8), on="group", broadcast=False),
    "broadcast": lambda frame: frame.merge(dd.from_pandas(LOOKUP, 2), on="group", broadcast=True),
    "sort": lambda frame: frame.sort_values("group").reset_index(drop=True),
    "deduplicate": lambda frame: frame.drop_duplicates(subset=["id"]),
}
ORDER_PRESERVING_OPERATIONS = {
    "identity": lambda frame: frame,
    "filter": lambda frame: frame[frame.a > 0],
    "standardize": lambda frame: frame.assign(a=(frame.a - frame.a.mean()) / frame.a.std()),
    "cumsum": lambda frame: frame.assign(a=frame.a.cumsum()),
    "lookup": lambda frame: frame.merge(LOOKUP, on="group", how="left"),
    "repartition": lambda frame: frame.repartition(npartitions=3).repartition(npartitions=7),
    "persist": lambda frame: frame.shuffle("group").persist(),
}


@pytest.fixture(scope="module")
def parquet_frame(tmp_path_factory):
    """Dask fuses more of its partitions for y than for X, which changes a shuffle's result."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("parquet")
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 4)), columns=list("abcd"))
    table = table.assign(id=table.index, y=table.index, group=rng.integers(0, 20, ROW_COUNT))
    dd.from_pandas(table, 8).to_parquet(directory)
    return dd.read_parquet(directory)


def convert_separately(frame):
    X, y = frame[FEATURES], frame.y
    return [(X.values, y.values), (X, y.values), (X.values, y), (X, y.compute().to_numpy())]


def assert_rows_match_labels(X, y):
    X, y = compute_inputs(X, y)
    np.testing.assert_array_equal(np.asarray(X)[:, 0], y)


@pytest.mark.parametrize("shuffle_method", ["disk", "tasks"])
@pytest.mark.parametrize("name", SHUFFLES)
def test_shuffled_rows_are_accepted_only_from_one_computation(parquet_frame, name, shuffle_method):
    with dask.config.set({"dataframe.shuffle.method": shuffle_method}):
        frame = SHUFFLES[name](parquet_frame)
        assert_rows_match_labels(frame[FEATURES], frame.y)
        values = frame[[*FEATURES, "y"]].values
        assert_rows_match_labels(values[:, :-1], values[:, -1])
        for X, y in convert_separately(frame):
            with pytest.raises(ValueError, match="same Dask shuffle"):
                compute_inputs(X, y)


@pytest.mark.parametrize("name", ORDER_PRESERVING_OPERATIONS)
def test_unshuffled_rows_are_accepted_from_separate_computations(parquet_frame, name):
    for X, y in convert_separately(ORDER_PRESERVING_OPERATIONS[name](parquet_frame)):
        assert_rows_match_labels(X, y)


def test_equal_unique_indexes_are_accepted_from_separate_shuffles(parquet_frame):
    frame = parquet_frame.assign(key=-parquet_frame.id).set_index("key")
    assert_rows_match_labels(frame[FEATURES], frame.y.compute())


def test_shuffled_labels_are_refused_for_local_rows(parquet_frame):
    frame = parquet_frame.shuffle("group")
    with pytest.raises(ValueError, match="same Dask shuffle"):
        compute_inputs(frame[FEATURES].compute().to_numpy(), frame.y)


def test_array_operations_that_mix_blocks_are_accepted(rng):
    y, indices = np.arange(ROW_COUNT), rng.permutation(ROW_COUNT)
    X = da.from_array(np.c_[y, y, y], chunks=(-1, 1)).rechunk((40, -1))
    assert_rows_match_labels(X, y)
    assert_rows_match_labels(X[indices], da.from_array(y, 70)[indices])
