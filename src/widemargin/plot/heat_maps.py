"""Heat map of the cross-validated score of every candidate in a search."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle
from sklearn.base import is_classifier

from widemargin.automatic.base import AutoEstimator
from widemargin.automatic.summary import format_number
from widemargin.engine.runtime.arrays import Array
from widemargin.plot import style

MAX_LABEL_FRACTION = 0.9  # of a cell's size, so that adjacent labels do not touch


def tuning(search: Any, *, x: str | None = None, y: str | None = None, ax: Any = None) -> Any:
    """Plot a search's mean test scores as a heat map, with the best one outlined.

    Combinations that were not evaluated stay blank. A cell that covers several candidates shows
    their best score.

    Parameters
    ----------
    search : a fitted `SVCCV`, `SVRCV`, `AutoSVC`, `AutoSVR` or ``GridSearchCV``
    x, y : parameter names, optional
        By default, C is on the x axis, and gamma and the kernel are on the y axis.
    ax : Matplotlib axes, optional
    """
    results = getattr(search, "cv_results_", None)
    if results is None or "mean_test_score" not in results:
        raise ValueError(
            "search has no cv_results_['mean_test_score']. Pass a fitted search with one metric."
        )
    params = pd.DataFrame(results["params"]).rename(columns=lambda name: name.rpartition("__")[2])
    if unknown := [name for name in (x, y) if name is not None and name not in params]:
        raise ValueError(
            f"x and y must be among the parameters {list(params)}; got {unknown[0]!r}."
        )
    x = x or ("C" if "C" in params and y != "C" else next(name for name in params if name != y))
    varying = [name for name in params if name != x and params[name].astype(str).nunique() > 1]
    y_names = [y] if y else [name for name in ("kernel", "gamma") if name in varying] or varying[:1]
    y_names = y_names or [name for name in params if name == "kernel" != x]
    column_indices, column_labels = _build_axis(params, [x])
    row_indices, row_labels = _build_axis(params, y_names)
    scores = np.full((len(row_labels), len(column_labels)), np.nan)
    np.fmax.at(scores, (row_indices, column_indices), results["mean_test_score"])

    ax = style.resolve_axes(ax)
    # Clip the lowest scores, which would otherwise take up most of the colour range.
    vmin = np.nanquantile(scores, 0.2)
    image = ax.imshow(scores, cmap="cividis", vmin=vmin, origin="lower", aspect="auto")
    extend = "min" if np.nanmin(scores) < vmin else "neither"
    ax.figure.colorbar(image, ax=ax, label=style.wrap_text(_get_metric_name(search)), extend=extend)
    best_index = int(np.nanargmax(results["mean_test_score"]))
    corner = column_indices[best_index] - 0.5, row_indices[best_index] - 0.5
    outline: Any = {"fill": False, "edgecolor": style.HIGHLIGHT, "linewidth": 2.5, "clip_on": False}
    ax.add_patch(Rectangle(corner, 1, 1, gid="best", zorder=5, **outline))
    style.set_row_labels(ax, row_labels)
    style.set_labels_and_title(ax, [x, ", ".join(y_names)], "Cross-validated scores, best framed")
    _label_columns(ax, column_labels)
    _label_cells(ax, scores)
    return ax


def _label_columns(ax: Any, labels: list[str]) -> None:
    """Set horizontal tick labels if they fit. Otherwise rotate them, and skip some if necessary."""
    ax.set_xticks(
        range(len(labels)), [style.wrap_text(label, style.TICK_WIDTH) for label in labels]
    )
    ax.tick_params(axis="x", labelsize="small")
    ax.figure.draw_without_rendering()
    max_width = MAX_LABEL_FRACTION * (ax.bbox.width / len(labels))
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    if max(box.width for box in boxes) > max_width:
        step = math.ceil(max(box.height for box in boxes) / max_width)
        wrapped = [label.get_text() for label in ax.get_xticklabels()]
        ax.set_xticks(range(0, len(labels), step), wrapped[::step], rotation=90)
        ax.figure.draw_without_rendering()


def _label_cells(ax: Any, scores: Array) -> None:
    """Write the scores horizontally if they fit, otherwise vertically, and otherwise hide them."""
    max_size, texts = MAX_LABEL_FRACTION * ax.bbox.size / scores.shape[::-1], []
    for (row, column), score in np.ndenumerate(scores):
        if not np.isnan(score):
            label = f"{score:.3f}" if 0.01 < abs(score) < 10 else f"{score:.3g}"
            text_style = {"ha": "center", "va": "center", "fontsize": "x-small"}
            color = "k" if ax.images[-1].norm(score) > 0.5 else "w"
            texts.append(ax.text(column, row, label, c=color, in_layout=False, **text_style))
    text_size = np.max([text.get_window_extent().size for text in texts], axis=0)
    if (text_size > max_size).any():
        for text in texts:
            text.set(rotation=90, visible=(text_size[::-1] <= max_size).all())


def _build_axis(params: pd.DataFrame, names: list[str]) -> tuple[list[int], list[str]]:
    """Return each candidate's index along the axis of the parameters `names`, and the labels."""
    keys: list[Any] = [
        tuple(
            (0, float(f"{v:.6g}")) if np.isreal(v) and v is not None else (1, str(v))
            for v in candidate.dropna()
        )
        for _, candidate in params[names].iterrows()
    ]
    ticks = sorted(set(keys))
    labels = [
        ", ".join(v if is_text else format_number(v, 3) for is_text, v in key) for key in ticks
    ]
    return [ticks.index(key) for key in keys], [style.format_name(label) for label in labels]


def _get_metric_name(search: Any) -> str:
    if isinstance(search, AutoEstimator):
        return str(search.report_["tuned_for"])
    scoring = getattr(search, "scoring", None)
    if scoring is None:
        return "accuracy" if is_classifier(search) else "R²"
    return style.format_name(scoring) if isinstance(scoring, str) else "score"
