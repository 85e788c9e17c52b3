import numpy as np
import pandas as pd
import pytest
from scipy import special

import widemargin as wm
from widemargin.automatic.random_intercepts import build_indicator_matrix, fit_random_intercepts
from widemargin.formats.inner_estimator import precompute_decision_values

USER_COUNT = 60
FIXED_PARAMS = {"kernel": "rbf", "C": 1.0, "gamma": 0.1}


def make_panel(rng, task, first_user=0, row_count=600):
    """The target depends on x and on the user, whose number says nothing about the effect."""
    users = first_user + rng.integers(0, USER_COUNT, row_count)
    X = pd.DataFrame({"x": rng.normal(size=row_count), "userId": 1000 + 7 * users})
    effects = np.random.default_rng(1).normal(size=first_user + USER_COUNT)
    y = X["x"] + 1.5 * effects[users] + rng.normal(0, 0.3, row_count)
    targets = {"linear": y, "skewed": np.exp(y / 2), "binary": y > 0}
    return X, np.asarray(targets.get(task, np.digitize(y, [-1, 1])))


def fit_model(task, X, y, **fit_params):
    if task in ("linear", "skewed"):
        return wm.AutoSVR(kernel="rbf", gamma=0.1).fit(X, y, **fit_params)
    return wm.AutoSVC(**FIXED_PARAMS, probability=True).fit(X, y, **fit_params)


@pytest.mark.parametrize("task", ["linear", "skewed", "binary", "multiclass"])
def test_identifier_improves_known_values_and_leaves_unseen_ones_unchanged(rng, task, tmp_path):
    X, y = make_panel(rng, task)
    model = fit_model(task, X, y)
    known_X, known_y = make_panel(rng, task)
    unseen_X, _ = make_panel(rng, task, first_user=USER_COUNT)
    baseline = fit_model(task, X[["x"]], y, groups=X["userId"])
    np.testing.assert_allclose(model.predict(unseen_X) * 1.0, baseline.predict(unseen_X) * 1.0)
    np.testing.assert_array_equal(model.predict(unseen_X[["x"]]), model.predict(unseen_X))
    assert model.held_out_score_ == baseline.held_out_score_

    known_score = model.score(known_X, known_y)
    assert known_score > max(0.7, baseline.score(known_X, known_y) + 0.15)
    reported_score = next(iter(model.report_["held_out_known"]["scores"].values()))
    assert reported_score == pytest.approx(known_score, abs=0.1)
    assert "unseen values of userId" in model.summary() and model.feature_importances_[1] > 0.4
    expected = model.predict(known_X)
    if task == "skewed":
        assert expected.mean() == pytest.approx(known_y.mean(), rel=0.1)
        lower, upper = model.predict_interval(known_X).T
        assert np.mean((lower <= known_y) & (known_y <= upper)) > 0.9

    wm.save(model, tmp_path / "model.wm")
    loaded = wm.load(tmp_path / "model.wm")
    for query in known_X.astype(str), known_X.astype(float).iloc[:, ::-1], known_X.to_numpy():
        np.testing.assert_array_equal(loaded.predict(query), expected)
    cached_model, values = precompute_decision_values(model, known_X)
    np.testing.assert_array_equal(cached_model.predict(values), expected)

    explanation = wm.explain(model, known_X[:20])
    totals = explanation.base_values + explanation.contributions.sum(axis=1)
    np.testing.assert_allclose(totals, explanation.scores, atol=1e-9)
    if task == "multiclass":
        np.testing.assert_array_equal(explanation.classes[:, 0], expected[:20])
    else:
        score_rows = getattr(model, "decision_function", model.predict)
        np.testing.assert_allclose(explanation.scores, score_rows(known_X[:20]))


@pytest.mark.parametrize("name", ["NO", "userId", "order_no"])
@pytest.mark.parametrize("row_count", [120, 1000])
def test_quantity_with_an_identifier_name_stays_a_number(rng, name, row_count):
    X = pd.DataFrame({name: rng.integers(1, 200, row_count), "x": rng.normal(size=row_count)})
    model = wm.AutoSVR(kernel="linear", C=1.0).fit(X, X[name] + rng.normal(size=row_count))
    assert model.held_out_score_ > 0.99 and not model.identifier_offsets_


def test_declared_category_stays_a_feature(rng):
    X, y = make_panel(rng, "linear")
    model = wm.AutoSVR(kernel="linear", C=1.0).fit(X.astype({"userId": "category"}), y)
    assert model.held_out_score_ > 0.9 and not model.identifier_offsets_


def test_table_of_only_identifiers_is_fitted(rng):
    users, items = rng.integers(0, 150, (2, 1500))
    X = pd.DataFrame({"user_id": users, "item_id": items}).map("K{:03}".format)
    y = rng.normal(size=150)[users] + rng.normal(size=150)[items]
    model = wm.AutoSVR(kernel="linear", C=1.0).fit(X[:1200], y[:1200])
    assert model.score(X[1200:], y[1200:]) > 0.85


@pytest.mark.parametrize("class_count", [1, 2, 4])
def test_random_intercepts_recover_an_effect_and_reject_noise(rng, class_count):
    codes, noise_codes = rng.integers(0, 100, (2, 10_000))
    scores = rng.normal(size=(10_000, class_count))
    effects = 0.5 * rng.normal(size=(100, class_count))
    effects -= effects.mean(axis=int(class_count > 1), keepdims=True)
    targets = scores + effects[codes] + rng.normal(size=scores.shape)
    if class_count > 1:
        targets = rng.multinomial(1, special.softmax(scores + effects[codes], axis=1))
    identifiers, weights = list(map(build_indicator_matrix, [noise_codes, codes])), np.ones(10_000)
    assert not fit_random_intercepts(identifiers, scores + effects[codes], targets, weights)
    offsets = fit_random_intercepts(identifiers, scores, targets, weights)
    assert np.mean((offsets[1] - effects) ** 2) < 0.3 * np.mean(effects**2)
    assert np.sum(offsets[1] * effects) / np.sum(offsets[1] ** 2) == pytest.approx(1, abs=0.15)
