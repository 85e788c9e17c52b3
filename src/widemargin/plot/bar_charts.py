"""Bar chart of the columns with the largest contributions."""

from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import to_dense
from widemargin.inspection.explanation import Explanation
from widemargin.plot import style


def contributions(
    explanation: Explanation, row: int | None = None, *, top: int = 12, ax: Any = None
) -> Any:
    """Plot the largest contributions to one row's score, or their mean magnitude over all rows.

    Parameters
    ----------
    explanation : the result of `explain`
    row : int, optional
        A positional index into the explained rows.
    top : int, default=12
        The maximum number of columns to show.
    ax : Matplotlib axes, optional
    """
    matrix = explanation.require_contributions()
    values = to_dense(abs(matrix).mean(axis=0) if row is None else matrix[[row]]).ravel()
    order = np.argsort(-abs(values), kind="stable")[: min(top, np.count_nonzero(values))][::-1]
    ax = style.resolve_axes(ax)
    colors = [style.get_color(int(values[column] < 0)) for column in order]
    ax.barh(range(len(order)), values[order], color=colors, height=0.7)
    style.set_row_labels(ax, [explanation.feature_names[column] for column in order])
    ax.axvline(0, color=style.BLACK, linewidth=0.8)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.tick_params(axis="y", length=0)
    title, label = f"What moves the scores of {matrix.shape[0]:,} rows", "mean size of contribution"
    if row is not None:
        title, label = explanation.format_heading(row, style.MAX_NAME_LENGTH), "contribution"
    style.set_labels_and_title(ax, [label], title)
    return ax
