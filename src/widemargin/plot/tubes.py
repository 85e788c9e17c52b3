"""A regressor's fitted function, its epsilon tube and its slacks."""

from typing import Any

import numpy as np
from matplotlib.patches import Patch

from widemargin.automatic.summary import format_number
from widemargin.inspection.geometry import resolve_epsilon
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.plot import projections, style

CURVE_POINTS = 400


def tube(
    model: Any, X: Any, y: Any, *, feature: Any = None, ax: Any = None, legend: bool = True
) -> Any:
    """Plot a regressor's fitted function, its epsilon tube, and its support vectors.

    With several columns, the targets are plotted against the predictions, and the tube then runs
    along the diagonal.

    Parameters
    ----------
    model : a fitted widemargin regressor, or a pipeline or grid search that ends in one
    X, y
        The rows to plot, of which at most 2,000 are shown. Support vectors are circled if these
        are the training rows.
    feature : column name or index, optional
        Plot a slice along this column, with the others fixed at their median or mode.
    ax : Matplotlib axes, optional
    legend : bool, default=True
    """
    adapter = ModelAdapter(model)
    X, y = adapter.materialize_inputs(X, y)
    if not adapter.is_regressor:
        raise TypeError(
            f"model must be a regressor; got {type(adapter.model).__name__}. "
            "For a classifier or an outlier detector, use plot.boundary."
        )
    ax, handles = draw_tube(adapter, X, y, None if feature is None else [feature], ax)
    if legend:
        style.add_legend(ax, handles)
    return ax


def draw_tube(
    adapter: ModelAdapter, X: Any, y: Any, features: Any, ax: Any
) -> tuple[Any, list[Any]]:
    """Return the axes and their legend handles."""
    sample, transform = projections.sample_rows(adapter, X), adapter.target_transform
    target_name = style.format_name(getattr(y, "name", None) or "y")
    y = adapter.parse_regression_target(y, np.shape(X)[0])[sample.row_indices]
    values = adapter.view.compute_decision_values(sample.features)[0]
    residuals = transform.forward_transform(y) - values
    epsilon = resolve_epsilon(adapter.estimator, residuals)
    offsets = np.array([[-epsilon], [epsilon]])
    projection = projections.project_onto_columns(adapter, sample.X, features, max_dimensions=1)
    x = transform.compute_predictions(values) if projection is None else projection.points[:, 0]
    grid = np.linspace(*projections.compute_limits(x[:, None])[0], CURVE_POINTS)
    if projection is None:
        curve, grid_values = (
            grid,
            (transform.forward_transform(grid) - transform.offset) / transform.slope,
        )
    else:
        grid_values = adapter.view.compute_decision_values(projection.to_features(grid[:, None]))[0]
        curve = transform.compute_predictions(grid_values)

    ax, points = style.resolve_axes(ax), np.c_[x, y]
    tube_bounds = transform.inverse_transform(grid_values + offsets)
    ax.fill_between(grid, *tube_bounds, color=style.get_tint(0), gid="tube")
    ax.plot(grid, curve, gid="function", zorder=5, **style.SOLID)
    ax.plot(grid, tube_bounds.T, zorder=5, **style.DASHED)
    handles = style.draw_points(ax, points, np.zeros(len(y)), ["rows"])
    handles += [style.make_line_handle("prediction", style.SOLID)]
    label = f"tube, ±{format_number(transform.scale * epsilon, 3)}"
    label += f" in the {transform.description}" * (transform.power != 1)
    handles += [Patch(color=style.get_tint(0), label=label, gid="tube")]
    slice_caption = projection.caption if projection else ""
    if len(y) <= style.MAX_OVERLAY_MARKS and not slice_caption:
        line_style = {"color": style.HIGHLIGHT, "linewidth": 1.0}
        nearest_in_tube = np.clip(y, *transform.inverse_transform(values + offsets))
        ax.vlines(x, nearest_in_tube, y, gid="slacks", **line_style)
        handles.append(style.make_line_handle("slack", line_style))
    is_support = sample.is_support if adapter.has_support_vectors else abs(residuals) >= epsilon
    handles += style.circle_support_vectors(ax, points, is_support)
    ax.set_xlim(grid[0], grid[-1])
    x_label = f"predicted {target_name}" if projection is None else projection.axis_labels[0]
    caption = f"{slice_caption} {sample.caption}".strip()
    style.set_labels_and_title(
        ax, [x_label, target_name], style.format_model_title(adapter.estimator), caption
    )
    return ax, handles
