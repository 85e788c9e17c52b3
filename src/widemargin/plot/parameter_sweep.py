"""A grid of subplots, one for each value of one or two parameters."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from widemargin.automatic.summary import format_params
from widemargin.estimators.parameters import to_list
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.plot import style
from widemargin.plot.boundaries import draw_boundary
from widemargin.plot.tubes import draw_tube

PANEL_INCHES, MAX_PANELS = 3.0, 64
PANEL_TITLE_WIDTH = 30  # in characters


def sweep(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    features: Sequence[Any] | None = None,
    ax: Any = None,
    legend: bool = True,
    **values: Any,
) -> Any:
    """Fit and plot a clone of an estimator for each value of one parameter, or of two.

    ``sweep(SVC(), X, y, gamma=[1, 10, 200], C=[5, 500])`` has a row per gamma and a column per C.
    It returns the array of axes.

    Parameters
    ----------
    estimator : a widemargin estimator, or a pipeline that ends in one
        It is not modified.
    X, y : the training data
    features : as for `boundary`, or for a regressor, one column in a list
    ax : array of Matplotlib axes, one per panel, optional
    legend : bool, default=True
    **values : lists
        The values of each parameter, such as ``kernel``, ``C`` or ``gamma``.
    """
    grid = {name: to_list(choices) for name, choices in values.items()}
    shape = [len(choices) for choices in grid.values()]
    n_panels = math.prod(shape)
    if not (1 <= len(shape) <= 2 and 1 <= n_panels <= MAX_PANELS):
        raise ValueError(
            f"Pass one or two parameters, as in C=[1, 100], with 1 to {MAX_PANELS} combinations of "
            f"values; got value counts of {shape} for {list(grid)}."
        )
    panels = _create_panels(shape) if ax is None else np.asarray(ax, object)
    if panels.size != n_panels:
        raise ValueError(f"ax must have {n_panels} axes, one per panel; got {panels.size}.")
    handles_by_label: dict[str, Any] = {}
    for panel, combination in zip(panels.flat, itertools.product(*grid.values()), strict=True):
        model, params = clone(estimator), dict(zip(grid, combination, strict=True))
        is_for_last_step = isinstance(model, Pipeline) and not any("__" in name for name in grid)
        (model[-1] if is_for_last_step else model).set_params(**params)
        adapter = ModelAdapter(model.fit(X, y))
        draw_panel = draw_tube if adapter.is_regressor else draw_boundary
        table, targets = adapter.materialize_inputs(X, y)
        for handle in draw_panel(adapter, table, targets, features, panel)[1]:
            if handle.get_gid() == "tube":  # Omit the width, which can differ between panels.
                handle.set_label("tube")
            handles_by_label[handle.get_label()] = handle
        panel.set_title(
            style.wrap_text(format_params(params), PANEL_TITLE_WIDTH), fontsize="medium"
        )
        for caption in panel.texts:
            caption.set_fontsize("x-small")
        if ax is None:
            panel.label_outer()
    if legend:
        if ax is None:  # If this were set earlier, every panel's caption would add to the height.
            panels.flat[0].figure.set_gid(style.RESIZABLE_GID)
        target = panels.flat[0].figure if ax is None else panels.flat[0]
        style.add_legend(target, list(handles_by_label.values()), 2 * panels.shape[-1])
    return panels


def _create_panels(shape: list[int]) -> Any:
    from matplotlib import pyplot

    n_panels = math.prod(shape)
    n_columns = shape[1] if len(shape) == 2 else 2 if n_panels == 4 else min(n_panels, 3)
    n_rows = math.ceil(n_panels / n_columns)
    size = PANEL_INCHES * n_columns + 0.3, 0.9 * PANEL_INCHES * n_rows + 0.8
    figure = pyplot.figure(figsize=size, layout="constrained")
    panels = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]
    return np.array(panels).reshape(shape)
