import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from widemargin import AutoSVR
from widemargin.tables.column_names import require_columns
from widemargin.tables.containers import to_frame_if_tabular
from widemargin.tables.table import Table


def fit_linear(X, y):
    return AutoSVR(kernel="linear", C=10).fit(X, y)


@pytest.fixture
def orders(rng):
    frame = pd.DataFrame(
        {
            "mass": rng.normal(size=60),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, 60), "D"),
            "site": rng.choice(["north", "south", "west"], 60),
        }
    )
    return frame, frame["mass"] + 3 * (frame["site"] == "north")


CONTAINERS = {
    "dict of lists": lambda frame: frame.to_dict("list"),
    "dict of arrays": lambda frame: {name: frame[name].to_numpy() for name in frame},
    "records": lambda frame: frame.to_dict("records"),
    "Arrow table": pa.Table.from_pandas,
    "Arrow batch": pa.RecordBatch.from_pandas,
    "Polars": lambda frame: pytest.importorskip("polars").from_pandas(frame),
    "named index": lambda frame: frame.set_index("site"),
    "named index in Arrow": lambda frame: pa.Table.from_pandas(frame.set_index(["day", "site"])),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_model_and_predictions(orders, container):
    (frame, y), convert = orders, CONTAINERS[container]
    expected, model = fit_linear(frame, y).predict(frame), fit_linear(convert(frame), y)
    assert model.feature_names_in_.tolist() == ["mass", "day", "site"]
    for rows in slice(None), slice(3, 4), slice(3, 9):
        assert model.predict(convert(frame[rows])) == pytest.approx(expected[rows])
    assert model.predict(frame.iloc[7].to_dict()) == pytest.approx(expected[7:8])


@pytest.mark.parametrize(
    "labels",
    [[0, 1, 2], [2, 0, 1], [400, 500, 600], ["a", 400, 0.5], [("a", 1), ("a", 2), ("b", 1)]],
    ids=str,
)
def test_columns_are_matched_by_label_in_any_order(rng, labels):
    frame = pd.DataFrame(rng.normal(size=(60, 3)), columns=pd.Index(labels))
    model = fit_linear(frame, frame.to_numpy() @ [1, 2, 4])
    expected = model.predict(frame.to_numpy())
    for order in [0, 1, 2], [1, 2, 0], [2, 1, 0]:
        assert model.predict(frame.iloc[:, order]) == pytest.approx(expected)
        assert model.predict(frame.iloc[:, order].rename_axis("row")) == pytest.approx(expected)


def test_one_column_never_matches_two_names():
    assert require_columns(["B", "y", "Y"], ["Y", "y", "b"]) == [2, 1, 0]
    with pytest.raises(ValueError, match=r"missing: \['y'\]"):
        require_columns(["Y"], ["y"], reserved=["Y", "y"])
    with pytest.raises(ValueError, match="'AB' is 'ab' or 'Ab'"):
        require_columns(["AB"], ["ab", "Ab"])


def test_long_integers_beside_missing_cells_are_not_rounded():
    for X in pa.table({"id": [2**60 + 1, None]}), [{"id": 2**60 + 1}, {}]:
        assert to_frame_if_tabular(X)["id"].tolist() == [2**60 + 1, pd.NA]


def test_keys_in_another_case_are_one_column_unless_a_record_has_both():
    assert to_frame_if_tabular([{"a b": 1}, {"A_B": 2}]).to_dict("list") == {"a b": [1, 2]}
    assert to_frame_if_tabular([{"y": 1}, {"y": 2, "Y": 3}]).columns.tolist() == ["y", "Y"]


def test_arrow_dictionary_dtype_declares_categories():
    table = pa.table({"gene": pa.array(["AA", "Aa"]).dictionary_encode()})
    assert Table(table.to_pandas(types_mapper=pd.ArrowDtype)).is_categorical(0)


def test_embedding_is_one_cell():
    vectors = np.arange(6.0).reshape(3, 2)
    fixed_size = pa.FixedSizeListArray.from_arrays(vectors.ravel(), 2)
    for X in {"e": vectors}, {"e": vectors.tolist()}, pa.table({"e": fixed_size}):
        np.testing.assert_array_equal(np.stack(Table(X).get_column(0)), vectors)
    assert Table({"e": [1.0, 2.0], "n": 3}).get_column(0).tolist() == [[1.0, 2.0]]


def test_dok_matrix_is_not_a_dict_of_columns():
    assert Table(sparse.dok_array(np.eye(3))).get_column(1).tolist() == [0, 1, 0]
