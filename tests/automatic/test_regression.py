import numpy as np
import onnxruntime
import pandas as pd
import pytest

import widemargin as wm

RNG = np.random.default_rng(0)
X = np.c_[RNG.normal(size=(5000, 2)), RNG.integers(0, 8, 5000)]
NOISE, TRAIN, TEST = RNG.normal(size=5000), slice(600), slice(600, None)
SKEWED_TARGET = np.exp(1.2 * X[:, 0] + X[:, 2] % 2 + 0.2 * NOISE)


@pytest.fixture(scope="module")
def skewed_model():
    return wm.AutoSVR().fit(X[TRAIN], SKEWED_TARGET[TRAIN])


def test_skewed_target_selects_the_log_transform(skewed_model):
    predictions = skewed_model.predict(X[TEST])
    assert predictions.min() > 0 and np.median(abs(predictions / SKEWED_TARGET[TEST] - 1)) < 0.17
    assert (
        "logarithm of the target" in skewed_model.summary()
        and "8 categories" in skewed_model.summary()
    )


def test_target_transform_supports_save_explain_onnx_and_plots(skewed_model, tmp_path):
    wm.save(skewed_model, tmp_path / "model.wm")
    model, rows = wm.load(tmp_path / "model.wm"), X[:20].copy()
    rows[0, 2], rows[1, 2] = np.nan, 99
    predictions = skewed_model.predict(rows)
    np.testing.assert_array_equal(model.predict_interval(rows), skewed_model.predict_interval(rows))
    explanation = wm.explain(model, rows, baseline=X[20:23])
    np.testing.assert_allclose(explanation.scores, predictions)
    total = explanation.base_values + explanation.contributions.sum(axis=1)
    np.testing.assert_allclose(total, predictions, rtol=1e-6)
    session = onnxruntime.InferenceSession(wm.to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(None, {"X": rows})[0][:, 0], predictions, rtol=1e-6)
    margin = wm.margins(model, X[TRAIN], SKEWED_TARGET[TRAIN])
    assert margin.primal_objective == pytest.approx(margin.dual_objective, rel=0.01)
    points = wm.plot.tube(model, X[20:40], SKEWED_TARGET[20:40]).collections[1].get_offsets()
    np.testing.assert_allclose(points[:, 0], model.predict(X[20:40]))


@pytest.mark.parametrize("zero_fraction", [0, 0.8])
def test_predicted_counts_sum_to_the_observed_total(rng, zero_fraction):
    y = rng.poisson(rng.gamma(0.6, np.exp(1.5 + 0.4 * X[:, 0]) / 0.6)) * (
        rng.random(5000) >= zero_fraction
    )
    predictions = wm.AutoSVR(kernel="linear").fit(X[TRAIN], y[TRAIN]).predict(X[TRAIN])
    assert predictions.min() >= 0 and predictions.sum() == pytest.approx(y[TRAIN].sum(), rel=0.1)


def test_fit_is_robust_to_one_extreme_target():
    y = X[:, 0] + NOISE / 10
    model = wm.AutoSVR(kernel="linear").fit(X[TRAIN], np.r_[1e7, y[1:600]])
    assert model.score(X[TEST], y[TEST]) > 0.97


def test_intervals_reach_coverage_under_heteroscedastic_noise():
    y = X[:, 0] + NOISE * np.exp(X[:, 1] / 2)
    model, is_noisy = wm.AutoSVR(kernel="linear").fit(X[:1500], y[:1500]), X[1500:, 1] > 0
    for coverage in 0.5, 0.9:
        lower, upper = model.predict_interval(X[1500:], coverage).T
        is_covered = (lower <= y[1500:]) & (y[1500:] <= upper)
        for rows in is_noisy, ~is_noisy:
            assert is_covered[rows].mean() == pytest.approx(coverage, abs=0.05)
    for coverage, message in (90, "between 0 and 1"), (0.9999, "can be at most 0.998"):
        with pytest.raises(ValueError, match=message):
            model.predict_interval(X, coverage)


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_sequence_of_texts_is_read_as_one_text_column(rng, container):
    phrases = rng.choice(["good", "not good", "bad", "not bad"], 120)
    texts = [f"it was {phrase} on day d{index % 9}" for index, phrase in enumerate(phrases)]
    y = np.isin(phrases, ["good", "not bad"]) * 1.0  # only bigrams determine the target
    assert wm.AutoSVR(kernel="linear").fit(container(texts), y).score(container(texts), y) > 0.9


def test_intervals_shift_with_the_target():
    y = X[:200, 0] + NOISE[:200] * np.exp(X[:200, 0] / 2)
    reference, shifted = (
        wm.AutoSVR(C=1.0, gamma=0.1).fit(X[:200], y + shift) for shift in (0, 1e7)
    )
    np.testing.assert_allclose(
        shifted.predict_interval(X) - 1e7, reference.predict_interval(X), atol=1e-3
    )


@pytest.mark.parametrize(
    "format_target",
    [
        lambda seconds: [f"{value:,} kW" for value in seconds],
        lambda seconds: [f"{value:,}".replace(",", ".") for value in seconds],
        lambda seconds: [f"{value // 3600}h {value % 3600}s" for value in seconds],
        lambda seconds: pd.Series(pd.to_timedelta(seconds, "s")),
    ],
    ids=["unit", "thousands_point", "duration_text", "timedelta"],
)
def test_formatted_target_gives_the_model_of_its_numbers(rng, format_target):
    y = rng.integers(1000, 9000, 60)
    X = pd.DataFrame({"x": [f"{value / 70:.1f}".replace(".", ",") for value in y]})
    if "kW" in str(format_target(y)[0]):
        X["x"] = X["x"].str.replace(",", ".")
    expected = wm.AutoSVR(kernel="linear", C=1.0).fit(X, y)
    model = wm.AutoSVR(kernel="linear", C=1.0).fit(X, format_target(y))
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))
    assert model.score(X, format_target(y)) == expected.score(X, y)


def test_ambiguous_or_unparsable_target_is_rejected():
    X = np.arange(4.0)[:, None]
    with pytest.raises(ValueError, match="unambiguous format"):
        wm.AutoSVR().fit(X, ["1.482", "950", "2.100", "400"])
    with pytest.raises(ValueError, match="'high' at row 2"):
        wm.AutoSVR().fit(X, ["1", "2", "high", "4"])
