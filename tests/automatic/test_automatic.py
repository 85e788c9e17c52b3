import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import make_blobs, make_documents, make_wave
from sklearn.metrics import f1_score

from widemargin import AutoOneClassSVM, AutoSVC, AutoSVR, load, save
from widemargin.automatic import approximation, procedure, time_budget
from widemargin.automatic.sampling import RowSample

PENGUINS = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")


def test_default_classifier_fits_penguins_and_matches_columns_by_name():
    X, y = PENGUINS.drop(columns="species"), PENGUINS["species"]
    is_test = np.random.default_rng(0).random(344) < 0.3
    model = AutoSVC(probability=True).fit(X[~is_test], y[~is_test])
    assert model.score(X[is_test], y[is_test]) >= 0.97
    assert model.predict_proba(X).shape == (344, 3)
    for phrase in "island", "3 categories, one-hot", "held-out", "trivial baseline", "cross-valid":
        assert phrase in model.summary()
    shuffled = X[X.columns[::-1]].rename(columns=str.upper).assign(extra=1)
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(X))
    np.testing.assert_allclose(model.decision_function(X[3:4]), model.decision_function(X)[3:4])


def test_regression_is_invariant_to_feature_and_target_units():
    X, y = make_wave(500)
    reference = AutoSVR().fit(X, y)
    rescaled = AutoSVR().fit(X * [1e6, 1, 1e-3] + 50, 1e5 * y + 1e7)
    assert reference.held_out_score_ > 0.9
    assert rescaled.held_out_score_ == pytest.approx(reference.held_out_score_, abs=1e-3)
    assert rescaled.score(X * [1e6, 1, 1e-3] + 50, 1e5 * y + 1e7) > 0.9


def test_held_out_score_stays_near_chance_on_noise():
    X, y = make_blobs(600, 30, gap=0)
    assert AutoSVC(C=100.0, gamma=1.0).fit(X, y).held_out_score_ < 0.65


def test_default_decision_rule_beats_balanced_weights_on_rare_class_f1():
    X, y = make_blobs(4000, gap=1.0)  # with this overlap, balancing gives many false positives
    is_train = (y == 0) | (np.arange(4000) < 100)
    balanced = AutoSVC(class_weight="balanced").fit(X[is_train], y[is_train])
    assert np.mean(balanced.predict(X[~is_train]) == 1) > 0.75
    model = AutoSVC().fit(X[is_train], y[is_train])
    weights = np.where(y == 1, is_train[y == 1].mean(), 1)  # as rare as in training
    scores = [f1_score(y, fitted.predict(X), sample_weight=weights) for fitted in (model, balanced)]
    assert scores[0] > max(0.35, 1.3 * scores[1]) and "for the best f1_macro" in model.summary()


def test_rings_select_nonlinear_kernel_and_linear_kernel_fits_text():
    X, _ = make_blobs(400, 2)
    assert AutoSVC().fit(X, np.hypot(*(X - X.mean(0)).T) > 1.3).best_params_["kernel"] != "linear"
    assert AutoSVC(kernel="linear").fit(*make_documents(400, k=3)).held_out_score_ > 0.6


def test_timeout_fits_a_subset_and_reports_it(monkeypatch):
    monkeypatch.setattr(approximation, "NYSTROM_CLASSES", {})
    ticks = itertools.count()  # the clock advances by ten seconds on each call
    for module in time_budget, procedure:
        monkeypatch.setattr(module, "read_clock", lambda: 10.0 * next(ticks))
    model = AutoSVC(C=1.0, gamma=0.1).fit(*make_blobs(12_000, 8, gap=2))
    assert "left no time for the rest" in model.summary()
    assert model.estimator_.fit_status_ == 0


@pytest.mark.parametrize("exponent", [1.3, 2.0])
def test_fit_on_large_table_uses_most_of_the_timeout(monkeypatch, exponent):
    clock = [0.0]

    def simulate_fit(model, rows, timeout):
        clock[0] += (seconds := 0.25 * (len(rows) / 3000) ** exponent)
        return time_budget.TimedFit(model, len(rows), seconds) if seconds < timeout else None

    monkeypatch.setattr(time_budget, "read_clock", lambda: clock[0])
    monkeypatch.setattr(time_budget, "fit_with_timeout", simulate_fit)
    zeros = np.zeros(500_000, int)
    rows = RowSample(zeros, zeros, zeros + 1.0, zeros, zeros, None)
    assert time_budget.fit_largest_prefix(None, rows, 50.0).seconds > 20 and 40 < clock[0] < 50


@pytest.mark.parametrize("y", [[0, 1], [0, 0, 1], [0, 0, 1, 1, 2, 2]], ids=len)
def test_tiny_table_is_fitted_without_holdout(y):
    X = 10.0 * np.array(y)[:, None] + np.arange(len(y))[:, None] / 10
    assert AutoSVC(probability=True).fit(X, y).score(X, y) == 1
    for model in AutoSVC(), AutoSVR():
        assert len(model.fit(X, y).predict(X)) == len(y)
        assert "Too few rows" in model.summary()


def test_outlier_detector_flags_extreme_value_in_mixed_table():
    model = AutoOneClassSVM().fit(PENGUINS)
    assert np.mean(model.predict(PENGUINS) < 0) <= 0.05
    assert model.predict(PENGUINS[:1].assign(body_mass_g=40_000.0)) == -1


@pytest.mark.parametrize("damage", ["nan", "length", "width", "classes"])
def test_restore_fitted_state_rejects_corrupt_model(damage):
    model = AutoSVC(C=1.0, gamma=0.1).fit(PENGUINS.drop(columns="species"), PENGUINS["species"])
    encoder = model.preprocessor_.numeric_encoder
    encoder.fill_values[0] = np.nan if damage == "nan" else 0
    encoder.scales = encoder.scales[damage == "length" :]
    del model.preprocessor_.encoded_types[: damage == "width"]
    model.classes_ = model.classes_[:: -1 if damage == "classes" else 1]
    with pytest.raises(ValueError, match=r"NaN|do not agree|broadcast"):
        AutoSVC().restore_fitted_state(
            {name: value for name, value in vars(model).items() if name.endswith("_")}
        )


def test_imbalanced_date_labels_survive_save_and_load(tmp_path):
    X, y = make_blobs(200, gap=3)
    labels = np.array(["2020-01-01", "2021-01-01"], "M8[ns]")[y * (np.arange(200) < 60)]
    save(model := AutoSVC(kernel="linear").fit(X, labels), tmp_path / "model.wm")
    assert (load(tmp_path / "model.wm").predict(X) == model.predict(X)).all()
    assert "2021-01-01" in model.summary()


@pytest.mark.parametrize(
    ("labels", "dtype", "expected"),
    [
        (["2.1", "2.10", "NA"], "category", ["2.1", "2.10", "NA"]),
        ([0.5, 1.0, 2.5], "category", ["0.5", "1.0", "2.5"]),
        (pd.interval_range(0, 3), "category", ["(0, 1]", "(1, 2]", "(2, 3]"]),
        ([1, 2, 2**60 + 1], "Int64", [1, 2, 2**60 + 1]),
    ],
)
def test_declared_labels_are_verbatim(labels, dtype, expected):
    X, y = np.arange(30.0)[:, None] % 3, pd.Series(list(labels) * 10, dtype=dtype)
    model = AutoSVC(kernel="linear", C=10.0).fit(X, y)
    assert model.predict(X[:3]).tolist() == expected and model.score(X, y) == 1
