"""A regressor's residuals and prediction intervals."""

from typing import Any

import numpy as np

from widemargin.automatic.regression import DEFAULT_COVERAGE
from widemargin.engine.runtime.arrays import Array
from widemargin.plot import projections, style
from widemargin.plot.predictions import collect_regressor_predictions

# The mean residual is drawn for at most MAX_BINS bins, each with enough rows for a stable mean.
MAX_BINS, MIN_BIN_ROWS = 10, 25
# More intervals than this would overlap into a solid band.
MAX_INTERVALS = 120


def residuals(model: Any, X: Any = None, y: Any = None, *, ax: Any = None) -> Any:
    """Plot each row's target minus its prediction against the prediction, with binned means.

    Parameters
    ----------
    model : a fitted widemargin regressor, or a pipeline or grid search that ends in one
    X, y : rows that the model was not trained on, optional
        By default, the rows that an automatic model held out during its fit.
    ax : Matplotlib axes, optional
    """
    predictions, ax = collect_regressor_predictions(model, X, y), style.resolve_axes(ax)
    points = np.c_[predictions.y_pred, predictions.y_true - predictions.y_pred]
    rows, caption = _sample_by_rank(predictions.y_pred, projections.MAX_POINTS)
    handles = style.draw_points(ax, points[rows], np.zeros(len(rows)), ["rows"])
    ax.axhline(0, zorder=4, **style.DASHED)
    if (n_bins := min(MAX_BINS, len(points) // MIN_BIN_ROWS)) > 1:
        bins = np.array_split(predictions.y_pred.argsort(), n_bins)
        means = np.array(
            [np.average(points[indices], 0, predictions.weights[indices]) for indices in bins]
        )
        handles += ax.plot(*means.T, color=style.HIGHLIGHT, label="mean", zorder=5, gid="mean")
    axis_labels = ["prediction", "true value less prediction"]
    style.set_labels_and_title(ax, axis_labels, "Residuals", predictions.caption + caption)
    style.add_legend(ax, handles)
    return ax


def intervals(model: Any, X: Any = None, y: Any = None, *, ax: Any = None) -> Any:
    """Plot an `AutoSVR`'s 90% prediction intervals with the true values, and their coverage.

    The parameters are those of `residuals`.
    """
    predictions = collect_regressor_predictions(model, X, y)
    if predictions.bounds is None:
        raise ValueError(
            "model has no prediction intervals. plot.intervals needs an AutoSVR that was fitted to "
            "enough rows to calibrate them."
        )
    ax, y_true, (lower, upper) = style.resolve_axes(ax), predictions.y_true, predictions.bounds.T
    is_outside = (y_true < lower) | (y_true > upper)
    rows, caption = _sample_by_rank(predictions.y_pred, MAX_INTERVALS)
    percentiles, label = np.linspace(0, 100, len(rows)), f"{DEFAULT_COVERAGE:.0%} interval"
    handles = [ax.vlines(percentiles, lower[rows], upper[rows], color="#bbbbbb", label=label)]
    handles += ax.plot(percentiles, predictions.y_pred[rows], label="prediction", **style.SOLID)
    names = ["true value inside", "true value outside"]
    handles += style.draw_points(ax, np.c_[percentiles, y_true[rows]], is_outside[rows], names)
    observed_coverage = 1 - np.average(is_outside, weights=predictions.weights)
    title = f"The {label}s hold {observed_coverage:.1%} of the rows"
    axis_labels = ["percentile of the prediction", "value"]
    style.set_labels_and_title(ax, axis_labels, title, predictions.caption + caption)
    style.add_legend(ax, handles)
    return ax


def _sample_by_rank(values: Array, max_count: int) -> tuple[Array, str]:
    """Return the indices of evenly spaced ranks of `values`, and a caption if any are omitted."""
    ranks = np.linspace(0, len(values) - 1, min(max_count, len(values))).round().astype(np.intp)
    caption = f" {max_count:,} of them are drawn." * (max_count < len(values))
    return values.argsort(kind="stable")[ranks], caption
