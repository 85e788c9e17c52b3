import matplotlib.pyplot as plt
import numpy as np
import pytest
from reference import make_blobs, make_wave
from sklearn import metrics

import widemargin as wm
from widemargin import plot


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_lines(ax, gid):
    return [line.get_xydata() for line in ax.lines if line.get_gid() == gid]


def get_legend_labels(ax):
    return [text.get_text() for text in ax.figure.legends[0].get_texts()]


@pytest.mark.parametrize("names", [["a", "rare"], ["z", "rare"]])
def test_held_out_curves_match_report_and_mark_threshold(names):
    X, y = make_blobs(900, d=2, gap=1.5)
    X, y = X[(mask := (y == 0) | (np.arange(900) % 3 == 0))], np.array(names)[y[mask]]
    model = wm.AutoSVC(kernel="linear", C=1, threshold=0.3, probability=True).fit(X, y)
    held_out = model.report_["held_out"]
    class_scores = held_out["by_class"][held_out["classes"].index("rare")]
    roc_ax, precision_ax = plot.roc(model), plot.precision_recall(model)
    assert metrics.auc(*get_lines(roc_ax, "curve")[0].T) == pytest.approx(held_out["scores"]["AUC"])
    expected_label = f"rare: average precision {class_scores['average precision']:.3f}"
    assert expected_label in get_legend_labels(precision_ax)
    operating_point = get_lines(precision_ax, "threshold")[0]
    np.testing.assert_allclose(
        operating_point, [[class_scores["recall"], class_scores["precision"]]]
    )
    assert np.isclose(get_lines(precision_ax, "curve")[0], operating_point).all(axis=1).any()
    threshold = 0.3 if model.classes_[1] == "rare" else 0.7
    assert f"threshold, {threshold}" in get_legend_labels(roc_ax)
    assert get_lines(plot.calibration(model), "threshold")[0][0, 0] == pytest.approx(threshold)


def test_curves_use_explicit_rows_and_reject_missing_input():
    X, y = make_blobs(1500, d=2, k=3, gap=2)
    model = wm.LinearSVC().fit(X[:500], y[:500])
    ax, recalls = plot.roc(model, X, y), metrics.recall_score(y, model.predict(X), average=None)
    np.testing.assert_allclose(np.vstack(get_lines(ax, "threshold"))[:, 1], recalls)
    with pytest.raises(ValueError, match="probability=True"):
        plot.calibration(model, X, y)
    with pytest.raises(ValueError, match="Pass both X and y"):
        plot.roc(model)
    model = wm.SVC(probability=True, random_state=0).fit(X[:500], y[:500])
    probabilities, frequencies = get_lines(plot.calibration(model, X[500:], y[500:]), "curve")[0].T
    assert len(probabilities) > 2 and abs(probabilities - frequencies).mean() < 0.1


def test_residual_and_interval_plots_match_predictions():
    X, y = make_wave(400, 2)
    model = wm.AutoSVR(kernel="rbf", C=3, gamma=0.5).fit(X[:300], y[:300])
    y_pred, residuals = plot.residuals(model, X[300:], y[300:]).collections[0].get_offsets().T
    np.testing.assert_allclose(np.sort(y_pred + residuals), np.sort(y[300:]), atol=1e-12)
    lower, upper = model.predict_interval(X[300:]).T
    coverage = np.mean((lower <= y[300:]) & (y[300:] <= upper))
    assert f"hold {coverage:.1%}" in plot.intervals(model, X[300:], y[300:]).get_title()
    with pytest.raises(TypeError, match="must be a classifier"):
        plot.roc(model)
