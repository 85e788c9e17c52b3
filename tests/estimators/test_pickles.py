"""Pickles that widemargin 0.2.0 wrote must load with the same predictions.

The fixture maps a name to a fitted estimator, query rows, and the outputs of its methods on those
rows in 0.2.0. It refers only to widemargin's public classes and to NumPy's dense arrays.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest

from widemargin import load, save
from widemargin.estimators.base import PickleVersionWarning

FIXTURE_PATH = Path(__file__).parent / "fixtures" / "version-0.2.0.pkl"


@pytest.fixture
def cases():
    with pytest.warns(PickleVersionWarning, match=r"pickled by widemargin 0\.2\.0"):
        return pickle.loads(FIXTURE_PATH.read_bytes())


def test_released_pickles_keep_their_predictions(cases, tmp_path):
    for name, (model, X, expected_outputs) in cases.items():
        save(model, tmp_path / "model.wm")
        for restored in model, load(tmp_path / "model.wm"):
            for method, expected in expected_outputs.items():
                actual = getattr(restored, method)(X)
                np.testing.assert_allclose(actual, expected, atol=1e-9, err_msg=f"{name} {method}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("NuSVC", [0.3] * 3), ("imported NuSVC", [0.3] * 3), ("OneClassSVM", 0.3)],
)
def test_released_pickles_get_the_fitted_nu(cases, name, expected):
    """All were fitted with nu=0.3. The NuSVC had `set_params(nu=0.9)` applied afterwards."""
    np.testing.assert_array_equal(cases[name][0].nu_, expected, strict=True)
