import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

import widemargin as wm

RNG = np.random.default_rng(0)
N_ROWS, TRAIN, TEST = 1600, slice(800), slice(800, None)
LOAD, SITE = (
    RNG.normal(size=N_ROWS),
    RNG.choice(["north", "south", "yard"], N_ROWS, p=[0.5, 0.4, 0.1]),
)
READINGS = pd.DataFrame(
    {
        "load": np.r_[-9999, LOAD[1:]],
        "current": 5 * LOAD + RNG.normal(size=N_ROWS) / 2,
        "temperature": 20 * (SITE == "south") + RNG.normal(size=N_ROWS),
        "alarm": 0.0,
        "site": SITE,
        "time": pd.date_range("2024-01-01", periods=N_ROWS, freq="h"),
        "uptime": np.cumsum(RNG.random(N_ROWS)),
    }
)


@pytest.fixture(scope="module")
def model():
    return wm.AutoOneClassSVM().fit(READINGS[TRAIN])


def test_later_rows_have_the_training_outlier_rate(model):
    assert 0.045 < np.mean(model.predict(READINGS[TRAIN]) < 0) <= 0.05
    assert np.mean(model.predict(READINGS[TEST]) < 0) < 0.08


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize(
    "fault",
    [
        {"load": 15.0},
        {"load": 1.0, "current": -5.0},
        {"site": "north", "temperature": 20.0},
        {"alarm": 0.01},
        {"site": "moon"},
        {"temperature": np.nan},
    ],
    ids=str,
)
def test_sensor_faults_are_flagged(model, fault):
    assert np.mean(model.predict(READINGS[TEST].assign(**fault)) < 0) > 0.95


def test_anomaly_cluster_in_training_data_is_detected(rng):
    X = rng.normal(size=(800, 5))
    X[:56] = 4 + X[:56] / 10
    scores = wm.AutoOneClassSVM().fit(X).score_samples(X)
    assert average_precision_score(np.arange(800) < 56, -scores) > 0.95


def test_explanation_of_whitened_model_uses_original_columns(model):
    inlier = READINGS[5:6]
    explanation = wm.explain(model, inlier.assign(current=40.0), baseline=inlier)
    change = model.decision_function(inlier.assign(current=40.0)) - model.decision_function(inlier)
    np.testing.assert_allclose(explanation.contributions[0], np.eye(7)[1] * change, atol=1e-8)
    explanation = wm.explain(model, inlier.assign(site="moon"))
    assert explanation.contributions[0].argmin() == 4
    assert explanation.base_values + explanation.contributions.sum() == pytest.approx(
        explanation.scores
    )


def test_whitening_survives_save_and_onnx_export(tmp_path):
    X = READINGS.iloc[:200, :4].to_numpy()
    wm.save(model := wm.AutoOneClassSVM().fit(X[:100]), tmp_path / "model.wm")
    proto = wm.to_onnx(wm.load(tmp_path / "model.wm")).SerializeToString()
    scores = onnxruntime.InferenceSession(proto).run(None, {"X": X})[1]
    np.testing.assert_allclose(scores[:, 0], model.decision_function(X), atol=1e-9)


def test_new_texts_from_the_training_distribution_are_rarely_flagged(rng):
    texts = [" ".join(f"w{index}" for index in rng.choice(150, 8)) for _ in range(900)]
    assert np.mean(wm.AutoOneClassSVM().fit(texts[:300]).predict(texts[300:]) < 0) < 0.15
