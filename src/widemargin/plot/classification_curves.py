"""ROC, precision-recall and calibration curves."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D
from sklearn import metrics

from widemargin.automatic.summary import format_number
from widemargin.engine.runtime.arrays import Array
from widemargin.plot import style
from widemargin.plot.predictions import ClassifierPredictions, collect_classifier_predictions

# More curves than this are hard to distinguish.
MAX_CURVES = 6
# Adjacent bins are merged until each has MIN_BIN_ROWS rows, which gives its frequency to about 0.2.
N_BINS, MIN_BIN_ROWS = 10, 20
MARKER_STYLE: dict[str, Any] = {"marker": "o", "linestyle": "none", "markeredgecolor": style.BLACK}
UNIT_LIMITS = -0.03, 1.03  # padded, so that the frame does not hide a curve at 0 or 1


def roc(model: Any, X: Any = None, y: Any = None, *, ax: Any = None) -> Any:
    """Plot the true positive rate against the false positive rate, at every threshold.

    A dot marks the operating point of ``predict``. With more than two classes, the curves are
    one-vs-rest, and the six with the smallest area are drawn.

    Parameters
    ----------
    model : a fitted widemargin classifier, or a pipeline or grid search that ends in one
    X, y : rows that the model was not trained on, optional
        By default, the rows that an automatic model held out during its fit.
    ax : Matplotlib axes, optional
    """
    predictions, ax = collect_classifier_predictions(model, X, y), style.resolve_axes(ax)
    areas, caption = _compute_areas(predictions, metrics.roc_auc_score)
    weights = predictions.weights
    for curve_index, (class_index, area) in enumerate(areas.items()):
        is_positive, is_predicted, scores = _binarize_predictions(predictions, class_index)
        fpr, tpr, _ = metrics.roc_curve(is_positive, scores, sample_weight=weights)
        operating_point = [
            np.average(is_predicted, weights=weights * mask) for mask in (~is_positive, is_positive)
        ]
        label = f"{style.format_name(predictions.classes[class_index])}: AUC {area:.3f}"
        color = style.get_color(curve_index)
        ax.plot(fpr, tpr, color=color, label=label, gid="curve")
        ax.plot(*operating_point, color=color, gid="threshold", zorder=5, **MARKER_STYLE)
    ax.plot([0, 1], [0, 1], label="chance", gid="guide", **style.DASHED)
    axis_labels = ["false alarms among the other rows", "share found (recall)"]
    return _annotate_axes(ax, predictions, axis_labels, "ROC curve", caption)


def precision_recall(model: Any, X: Any = None, y: Any = None, *, ax: Any = None) -> Any:
    """Plot precision against recall, at every threshold.

    The dot, the choice of classes and the parameters are those of `roc`.
    """
    predictions, ax = collect_classifier_predictions(model, X, y), style.resolve_axes(ax)
    areas, caption = _compute_areas(predictions, metrics.average_precision_score)
    weights = predictions.weights
    for curve_index, (class_index, area) in enumerate(areas.items()):
        is_positive, is_predicted, scores = _binarize_predictions(predictions, class_index)
        precision, recall, _ = metrics.precision_recall_curve(
            is_positive, scores, sample_weight=weights
        )
        label = (
            f"{style.format_name(predictions.classes[class_index])}: average precision {area:.3f}"
        )
        color = style.get_color(curve_index)
        ax.step(recall, precision, where="post", c=color, label=label, gid="curve")
        true_positives = weights @ (is_positive & is_predicted)
        predicted_positives = weights @ is_predicted
        operating_point = (
            true_positives / (weights @ is_positive),
            true_positives / predicted_positives if predicted_positives else 1.0,
        )
        ax.plot(*operating_point, color=color, gid="threshold", zorder=5, **MARKER_STYLE)
        if len(areas) == 1:
            prevalence = np.average(is_positive, weights=weights)
            ax.axhline(prevalence, label="chance", gid="guide", **style.DASHED)
    axis_labels = ["share found (recall)", "share of right calls (precision)"]
    return _annotate_axes(ax, predictions, axis_labels, "Precision and recall", caption)


def calibration(model: Any, X: Any = None, y: Any = None, *, ax: Any = None) -> Any:
    """Plot the observed frequency of a class against its predicted probability.

    Each bar is a 95% confidence interval. With more than two classes, the probability is that of
    each row's predicted class. The parameters are those of `roc`.
    """
    predictions = collect_classifier_predictions(model, X, y)
    if not predictions.are_probabilities:
        raise ValueError(
            "plot.calibration needs probabilities. Fit the model with probability=True."
        )
    ax, weights = style.resolve_axes(ax), predictions.weights
    class_indices, label = predictions.y_pred, "the predicted class"
    if predictions.thresholds is not None:
        class_indices = np.full(len(class_indices), predictions.positive_index)
        label = style.format_name(predictions.classes[predictions.positive_index])
        threshold = predictions.thresholds[predictions.positive_index]
        line_style: Any = {"color": style.HIGHLIGHT, "linewidth": 1, "gid": "threshold"}
        ax.axvline(threshold, label=_format_threshold_label(predictions), **line_style)
    probabilities = predictions.scores[np.arange(len(class_indices)), class_indices]
    bins = _assign_bins(probabilities)
    bin_weights = np.bincount(bins, weights)
    mean_probabilities = np.bincount(bins, weights * probabilities) / bin_weights
    frequencies = np.bincount(bins, weights * (predictions.y_true == class_indices)) / bin_weights
    effective_counts = bin_weights**2 / np.bincount(bins, weights**2)
    ax.vlines(mean_probabilities, *_compute_wilson_bounds(frequencies, effective_counts), alpha=0.5)
    color = style.get_color(0)
    ax.plot(mean_probabilities, frequencies, marker="o", color=color, label=label, gid="curve")
    ax.plot([0, 1], [0, 1], label="perfect", gid="guide", **style.DASHED)
    axis_labels = ["probability given", "share of rows in which it came true"]
    return _annotate_axes(ax, predictions, axis_labels, "Calibration", "Bars are 95% intervals.")


def _binarize_predictions(
    predictions: ClassifierPredictions, class_index: int
) -> tuple[Array, Array, Array]:
    """Return the true labels, predicted labels and scores of one class against the rest."""
    scores = predictions.scores[:, class_index]
    return predictions.y_true == class_index, predictions.y_pred == class_index, scores


def _compute_areas(predictions: ClassifierPredictions, metric: Any) -> tuple[dict[int, float], str]:
    """Return `metric` for each class index to plot, and a caption if some classes are omitted."""
    if len(present := np.unique(predictions.y_true).tolist()) < 2:
        raise ValueError(f"y must contain at least two classes for a curve; it has {len(present)}.")
    areas = {}
    for class_index in present if predictions.thresholds is None else [predictions.positive_index]:
        is_positive, _, scores = _binarize_predictions(predictions, class_index)
        areas[class_index] = metric(is_positive, scores, sample_weight=predictions.weights)
    worst = sorted(sorted(areas, key=areas.__getitem__)[:MAX_CURVES])
    caption = f"The worst {len(worst)} of {len(areas):,} classes." * (len(worst) < len(areas))
    return {class_index: areas[class_index] for class_index in worst}, caption


def _assign_bins(probabilities: Array) -> Array:
    """Return each row's bin index, after adjacent uniform bins with too few rows are merged."""
    uniform_bins = np.minimum(probabilities * N_BINS, N_BINS - 1).astype(np.intp)
    merged_bins, bin_index, bin_size, remaining = [], 0, 0, len(probabilities)
    for row_count in np.bincount(uniform_bins):
        merged_bins.append(bin_index)
        bin_size, remaining = bin_size + row_count, remaining - row_count
        if min(bin_size, remaining) >= MIN_BIN_ROWS:
            bin_index, bin_size = bin_index + 1, 0
    return np.array(merged_bins)[uniform_bins]


def _compute_wilson_bounds(frequencies: Array, counts: Array) -> tuple[Array, Array]:
    """Return the bounds of 95% Wilson intervals, whose width is positive even at 0 and 1."""
    prior = 1.96**2 / counts
    center = frequencies + prior / 2
    half_width = np.sqrt(prior * (frequencies * (1 - frequencies) + prior / 4))
    return (center - half_width) / (1 + prior), (center + half_width) / (1 + prior)


def _format_threshold_label(predictions: ClassifierPredictions) -> str:
    if predictions.thresholds is None:
        return "the model's decisions"
    return (
        f"threshold, {format_number(predictions.thresholds[predictions.positive_index] + 0.0, 3)}"
    )


def _annotate_axes(
    ax: Any, predictions: ClassifierPredictions, axis_labels: list[str], title: str, caption: str
) -> Any:
    handles = ax.get_legend_handles_labels()[0]
    if any(line.get_gid() == "threshold" and line not in handles for line in ax.lines):
        label = _format_threshold_label(predictions)
        handles.append(Line2D([], [], color="white", label=label, **MARKER_STYLE))
    ax.set(xlim=UNIT_LIMITS, ylim=UNIT_LIMITS)
    style.set_labels_and_title(ax, axis_labels, title, f"{predictions.caption} {caption}".strip())
    style.add_legend(ax, handles)
    return ax
