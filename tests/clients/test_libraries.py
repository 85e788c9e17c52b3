"""Tests against the third-party libraries that the extra "clients" installs."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import make_blobs

import widemargin as wm

LIBRARIES = "eli5", "grakel", "imblearn", "m2cgen", "mlflow", "nilearn", "pyod", "skops", "tslearn"
pytestmark = [
    pytest.mark.skipif(not all(map(importlib.util.find_spec, LIBRARIES)), reason="needs [clients]"),
    pytest.mark.filterwarnings("default"),
]


def test_patched_libraries_match_unpatched_results(tmp_path):
    program = Path(__file__).with_name("programs.py")
    for name, runner_arguments in {"unpatched": [], "patched": ["-m", "widemargin.run"]}.items():
        subprocess.run([sys.executable, *runner_arguments, program, tmp_path / name], check=True)
    patched, unpatched = (
        dict(np.load(tmp_path / f"{name}.npz")) for name in ("patched", "unpatched")
    )
    assert (set(patched.pop("packages")), set(unpatched.pop("packages"))) == (
        {"widemargin"},
        {"sklearn"},
    )
    for name, expected in unpatched.items():
        np.testing.assert_allclose(patched[name], expected, rtol=1e-3, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    "model", [wm.SVC(), wm.LinearSVC(), wm.NystromSVC(n_components=9)], ids=str
)
def test_m2cgen_code_matches_decision_function(model):
    import m2cgen

    (X, y), namespace = make_blobs(40), {}
    exec(m2cgen.export_to_python(wm.to_sklearn(model.fit(X, y))), namespace)
    np.testing.assert_allclose(
        list(map(namespace["score"], X)), model.decision_function(X), atol=1e-9
    )


def test_skops_trusts_every_estimator():
    import skops.io

    X, y = make_blobs(300)
    table = pd.DataFrame({"x": X[:, 0], "kind": y.astype(str), "note": ["a b", "c d e"] * 150})
    table["day"] = pd.date_range("2020-01-01", periods=300)
    names = [name.rpartition(".")[2] for name in wm.trusted_types()]
    for name in set(names) & set(wm.__all__) - {"MaxMarginClassifier"}:
        model, inputs = getattr(wm, name)(), X
        if name.startswith("Auto"):
            model, inputs = model.set_params(columns={"note": "text"}), table
        expected = model.fit(inputs, y).predict(inputs)
        loaded = skops.io.loads(skops.io.dumps(model), trusted=wm.trusted_types())
        np.testing.assert_allclose(loaded.predict(inputs), expected)


def test_mlflow_round_trip_preserves_predictions(tmp_path):
    import mlflow.sklearn

    X, y = make_blobs(60)
    model, trusted = wm.AutoSVC().fit(X, y), wm.trusted_types()
    mlflow.sklearn.save_model(model, tmp_path, skops_trusted_types=trusted, pip_requirements=[])
    np.testing.assert_array_equal(mlflow.sklearn.load_model(tmp_path).predict(X), model.predict(X))
