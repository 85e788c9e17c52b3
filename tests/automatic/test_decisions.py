import numpy as np
import pytest
from reference import make_blobs
from scipy.special import expit
from sklearn import metrics

import widemargin as wm
from widemargin.automatic import decisions, evaluation

RNG = np.random.default_rng(0)
X = RNG.normal(size=(21_000, 3))
TRUE_PROBABILITIES = expit(1.2 * X[:, 0] - 3)
y = RNG.random(len(X)) < TRUE_PROBABILITIES
TRAIN, TEST = slice(1000), slice(1000, None)


def fit_classifier(**params):
    return wm.AutoSVC(kernel="linear", probability=True, **params).fit(X[TRAIN], y[TRAIN])


@pytest.mark.parametrize("class_weight", ["auto", "balanced", None, {True: 4}], ids=str)
def test_class_weight_moves_threshold_and_keeps_probabilities_calibrated(class_weight):
    model = fit_classifier(class_weight=class_weight)
    probabilities, predictions = model.predict_proba(X[TEST])[:, 1], model.predict(X[TEST])
    assert probabilities.mean() == pytest.approx(y[TRAIN].mean(), abs=0.015)
    assert metrics.log_loss(y[TEST], probabilities) < 1.05 * metrics.log_loss(
        y[TEST], TRUE_PROBABILITIES[TEST]
    )
    expected = {"auto": 0.23, "balanced": y[TRAIN].mean(), "None": 0.5}.get(str(class_weight), 0.2)
    threshold = model.decision_rule_.threshold
    assert threshold == pytest.approx(expected, abs=0.08 if class_weight == "auto" else 1e-9)
    assert (predictions == (probabilities > threshold)).all()
    assert (predictions == (model.decision_function(X[TEST]) > 0)).all()


def test_each_scoring_maximizes_its_metric():
    predictions = {
        name: fit_classifier(scoring=name).predict(X[TEST]) for name in decisions.SCORINGS
    }
    for name in decisions.SCORINGS:
        scorer = metrics.get_scorer(name)
        scores = {
            scoring: scorer._score_func(y[TEST], labels, **scorer._kwargs)
            for scoring, labels in predictions.items()
        }
        assert scores[name] > max(scores.values()) - 0.01


def test_threshold_is_saved_and_can_be_overridden(tmp_path):
    wm.save(fit_classifier(threshold=0.1), tmp_path / "model.wm")
    model = wm.load(tmp_path / "model.wm")
    probabilities = model.predict_proba(X)[:, 1]
    assert (model.predict(X) == (probabilities >= 0.1)).all()
    assert (model.predict(X, threshold=0.3) == (probabilities >= 0.3)).all()
    assert "from a probability of 0.1" in model.summary()
    explanation = wm.explain(model, X[:9])
    np.testing.assert_allclose(explanation.scores, model.decision_function(X[:9]))
    for params in {"threshold": 0.3}, {"scoring": "f1"}:
        with pytest.raises(ValueError, match="takes two classes"):
            wm.AutoSVC(**params).fit(*make_blobs(30, k=3))


def test_confidence_matches_accuracy_with_many_small_classes():
    X, y = make_blobs(3200, 12, k=20, gap=2)
    model = wm.AutoSVC(probability=True, C=1.0, gamma=0.05).fit(X[:200], y[:200])
    probabilities = model.predict_proba(X[200:])
    assert probabilities.max(axis=1).mean() == pytest.approx(
        model.score(X[200:], y[200:]), abs=0.08
    )


def test_macro_f1_weights_are_a_local_optimum(rng):
    probabilities = rng.dirichlet([6, 1, 0.3], 20_000)
    labels = (probabilities.cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1)
    weights = decisions.optimize_decision_weights(
        "f1_macro", np.arange(3), probabilities, labels, np.ones(20_000)
    )
    best, *others = (
        metrics.f1_score(
            labels, (probabilities * weights * factors).argmax(axis=1), average="macro"
        )
        for factors in [1, *(1 + np.eye(3)), *(1 - np.eye(3) / 2)]
    )
    assert best > max(others)


@pytest.mark.parametrize("class_count", [2, 4])
def test_batched_metrics_match_scikit_learn(rng, class_count):
    probabilities, weights = rng.dirichlet(np.ones(class_count) * 30, 900).round(2), rng.random(900)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    y_true, predictions = (
        (probabilities + rng.random((900, class_count)) / 4).argmax(axis=1),
        probabilities.argmax(axis=1),
    )
    class_metrics, regression_metrics = (
        evaluation.ClassificationMetrics(np.arange(class_count)),
        evaluation.RegressionMetrics(),
    )
    for rows in np.split(np.arange(900), 3):
        class_metrics.add_predictions(
            y_true[rows], predictions[rows], probabilities[rows], True, weights[rows]
        )
        regression_metrics.add_predictions(
            1e9 + y_true[rows], 1e9 + probabilities[rows, 0], weights[rows]
        )
    result, weighting = class_metrics.compute_metrics(), {"sample_weight": weights}
    scores = probabilities[:, 1] if class_count == 2 else probabilities
    assert result["scores"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y_true, predictions, **weighting),
            "balanced accuracy": metrics.balanced_accuracy_score(y_true, predictions, **weighting),
            "macro F1": metrics.f1_score(y_true, predictions, average="macro", **weighting),
            "AUC": metrics.roc_auc_score(y_true, scores, multi_class="ovr", **weighting),
            "average precision": metrics.average_precision_score(y_true, scores, **weighting),
            "log loss": metrics.log_loss(y_true, probabilities, **weighting),
        }
    )
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(
        y_true, predictions, **weighting
    )
    assert [entry["precision"] for entry in result["by_class"]] == pytest.approx(precisions)
    assert [entry["recall"] for entry in result["by_class"]] == pytest.approx(recalls)
    functions = metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error
    expected = [function(y_true, probabilities[:, 0], **weighting) for function in functions]
    assert list(regression_metrics.compute_metrics()["scores"].values()) == pytest.approx(
        expected, rel=1e-5
    )


def test_binned_auc_is_close_to_exact_auc(rng, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_DISTINCT_SCORES", 1000)
    class_metrics = evaluation.ClassificationMetrics(np.array([False, True]))
    for rows in np.split(np.arange(len(y)), 21):
        class_metrics.add_predictions(y[rows], y[rows], TRUE_PROBABILITIES[rows], False)
    assert class_metrics.compute_metrics()["scores"]["AUC"] == pytest.approx(
        metrics.roc_auc_score(y, TRUE_PROBABILITIES), abs=0.005
    )


def test_standard_error_matches_std_over_samples(rng):
    y_true = rng.normal(size=(300, 200))
    results = [
        evaluation.RegressionMetrics()
        .add_predictions(sample, sample + rng.normal(size=200) / 2)
        .compute_metrics()
        for sample in y_true
    ]
    std = np.std([result["scores"]["R2"] for result in results])
    assert np.mean([result["standard_error"] for result in results]) == pytest.approx(std, rel=0.15)
