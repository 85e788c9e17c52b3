import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import widemargin as wm

DATA = runpy.run_path(str(Path(__file__).with_name("format_1_data.py")))
EXPECTED = json.loads((DATA["FIXTURES"] / "format-1.json").read_text())
# In the other queries, format 1 took a valid date, such as 05-Jan-21, for a missing one.
CORRECTLY_PARSED_ROWS = np.r_[2:5, 6:18]


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_model_keeps_its_predictions_on_raw_cells(name, tmp_path):
    wm.save(migrated := wm.load(DATA["FIXTURES"] / f"format-1-{name}.wm"), tmp_path / "resaved.wm")
    for model in migrated, wm.load(tmp_path / "resaved.wm"):
        predictions = DATA["compute_predictions"](model)
        assert {*predictions, "summary"} == set(EXPECTED[name])
        assert model.summary() == EXPECTED[name]["summary"]
        for method, values in predictions.items():
            actual, expected = np.array([values, EXPECTED[name][method]])[:, CORRECTLY_PARSED_ROWS]
            np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_format_1_margins_use_the_balanced_class_weights():
    model = wm.load(DATA["FIXTURES"] / "format-1-classes.wm")
    assert "weighted equally" in model.summary()
    margin = wm.margins(model, DATA["TRAINING_TABLE"], DATA["SIGNAL"] > 3)
    assert margin.primal_objective == pytest.approx(margin.dual_objective, rel=1e-6)


def test_format_1_predict_interval_raises():
    with pytest.raises(ValueError, match="Fit it again"):
        wm.load(DATA["FIXTURES"] / "format-1-values.wm").predict_interval(DATA["TRAINING_TABLE"])
