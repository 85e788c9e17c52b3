"""Inspection and plots take every column type, in every input container."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import widemargin as wm
from widemargin import plot

ROW_COUNT = 60
CONTAINERS = {
    "frame": lambda frame: frame,
    "named_index": lambda frame: frame.set_index("town"),
    "records": lambda frame: frame.to_dict("records"),
    "columns": lambda frame: frame.to_dict("list"),
    "arrow": pa.Table.from_pandas,
}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    minutes = rng.integers(60, 200, ROW_COUNT)
    return pd.DataFrame(
        {
            "mass": [f"1.{100 + value},5 kg" for value in minutes],
            "duration": [f"{value // 60}h {value % 60}min" for value in rng.permutation(minutes)],
            "day": [f"{day}/03/2024" for day in rng.integers(1, 29, ROW_COUNT)],
            "code": rng.choice(["1", "2", "4", "4", "f"], ROW_COUNT),
            "note": [" ".join(rng.choice(["good", "bad", "fast", "slow"], 7)) for _ in minutes],
            "vector": rng.normal(size=(ROW_COUNT, 8)).tolist(),
            "town": rng.choice(["Oslo", "Lima"], ROW_COUNT),
            "y": [f"{value} kW" for value in minutes],
        }
    )


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_results_of_a_frame(table, container):
    frame, y = table.drop(columns="y"), table["y"]
    X = CONTAINERS[container](frame)
    regressor = wm.AutoSVR(kernel="rbf", C=1.0, gamma=0.1).fit(frame, y)
    explanation = wm.explain(regressor, X, baseline=frame.iloc[0].to_dict())
    totals = explanation.base_values + explanation.to_frame().sum(axis=1)
    np.testing.assert_allclose(totals, regressor.predict(frame))
    assert explanation.feature_names == list(frame)
    margin = wm.margins(regressor, X, y)
    assert margin.primal_objective == pytest.approx(margin.dual_objective, rel=1e-3)
    lower, upper = plot.tube(regressor, X, y, feature="mass").get_xlim()
    assert 1100 < lower < 1170 < 1290 < upper < 1350

    classifier = wm.AutoSVC(kernel="rbf", C=1.0, gamma=0.1).fit(frame, labels := y > "150")
    for features in None, ["mass", "duration"]:
        assert plot.boundary(classifier, X, labels, features=features).collections
    plt.close("all")
