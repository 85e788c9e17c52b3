"""Decision regions, margins and support vectors, in one, two or three dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.patches import Patch
from mpl_toolkits.mplot3d.art3d import Poly3DCollection

from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.validation import to_label_list
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.plot import projections, style
from widemargin.plot.isosurface import compute_zero_isosurface
from widemargin.plot.projections import PlotProjection

GRID_RESOLUTIONS = {1: 1000, 2: 260, 3: 24}  # points per axis, by the number of dimensions
# The resolution is reduced once the grid's points times the elements of the model's vectors exceed
# MAX_GRID_WORK, a few seconds. Below MIN_GRID_RESOLUTION, a smooth boundary would show corners.
MAX_GRID_WORK, MIN_GRID_RESOLUTION = 1e10, 24


def boundary(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    features: Sequence[Any] | None = None,
    ax: Any = None,
    legend: bool = True,
) -> Any:
    """Plot the decision regions, margins and support vectors of a classifier or outlier detector.

    One column gives thresholds on a line, two give regions, and three a surface. More columns are
    projected onto a plane, and a caption gives the projection and its agreement with the full
    model. If that agreement is too low, only the rows are drawn.

    Parameters
    ----------
    model : a fitted widemargin estimator, or a pipeline or grid search that ends in one
    X, y
        The rows to plot, of which at most 2,000 are shown. Support vectors are circled if these
        are the training rows. Without `y`, the rows are coloured by their predicted class.
    features : one to three column names or indices, optional
        Plot a slice along these columns, with the others fixed at their median or mode.
    ax : Matplotlib axes, optional
    legend : bool, default=True
    """
    adapter = ModelAdapter(model)
    X, y = adapter.materialize_inputs(X, y)
    if adapter.is_regressor:
        raise TypeError(
            "model must be a classifier or an outlier detector; got "
            f"{type(adapter.model).__name__}. For a regressor, use plot.tube."
        )
    ax, handles = draw_boundary(
        adapter, X, y, [features] if np.isscalar(features) else features, ax
    )
    if legend:
        style.add_legend(ax, handles)
    return ax


def draw_boundary(
    adapter: ModelAdapter, X: Any, y: Any, features: Sequence[Any] | None, ax: Any
) -> tuple[Any, list[Any]]:
    """Return the axes and their legend handles."""
    sample = projections.sample_rows(adapter, X)
    max_dimensions = 2 if features is None and ax is not None and ax.name != "3d" else 3
    projection = projections.project_onto_columns(adapter, sample.X, features, max_dimensions)
    projection = projection or projections.project_onto_plane(adapter, sample.features)
    names = to_label_list(adapter.classes) if adapter.is_classifier else ["inlier", "outlier"]
    if y is None or not adapter.is_classifier:
        labels = adapter.predict_class_indices(sample.features)
    else:
        labels = adapter.encode_class_labels(y, np.shape(X)[0])[sample.row_indices]
    is_support, points = sample.is_support, projection.points
    if not adapter.has_support_vectors and y is not None:
        sample_margins = _compute_class_margins(
            adapter, adapter.view.compute_decision_values(sample.features)
        )
        is_support = sample_margins[labels, range(len(labels))] < 1 + 1e-3

    ax = style.resolve_axes(ax, max(2, points.shape[1]))
    resolution = _choose_grid_resolution(projection)
    grid_axes = [np.linspace(*limits, resolution) for limits in projections.compute_limits(points)]
    regions, scores, margins = _evaluate_grid(projection, grid_axes)
    is_calibrated = adapter.view.sigmoids is not None
    if len(grid_axes) == 1:
        grid_axes.append(np.array([-0.6, len(names) - 0.4]))
        regions, scores, margins = (np.stack([a, a], axis=-1) for a in (regions, scores, margins))
        jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(labels))
        points = np.c_[points, labels + jitter]
        style.set_row_labels(ax, names if len(names) <= style.MAX_LEGEND_CLASSES else [])
    if not projection.shows_regions:
        boundary_handles = []
    elif len(grid_axes) == 2:
        if len(names) > 2 and not is_calibrated:
            # Where votes tie, a class's region extends past the zero contour of its minimum
            # pairwise score. Mask that part, so that no boundary is drawn inside a region.
            is_predicted = [regions == class_index for class_index in range(len(scores))]
            scores = np.ma.masked_where((scores < 0) & is_predicted, scores)
        boundary_handles = _draw_regions(
            ax, grid_axes, regions, scores, margins if adapter.is_classifier else []
        )
    else:
        boundary_handles = _draw_surfaces(ax, grid_axes, scores[-1:] if len(names) == 2 else scores)
        _set_camera_angle(ax, points, labels)
    handles = style.draw_points(ax, points, labels, names) + boundary_handles
    handles += style.circle_support_vectors(ax, points, is_support)
    for axis, coordinates in zip("xyz", grid_axes, strict=False):
        ax.set(**{f"{axis}lim": (coordinates[0], coordinates[-1])})
    captions = [projection.caption, sample.caption]
    if is_calibrated and projection.shows_regions:
        captions.append("Regions follow the probabilities.")
    title = style.format_model_title(adapter.estimator)
    style.set_labels_and_title(ax, projection.axis_labels, title, " ".join(filter(None, captions)))
    return ax, handles


def _compute_class_margins(adapter: ModelAdapter, values: Array) -> Array:
    """Return the functional margin per class and row, which is 1 on the class's margin line."""
    return values if adapter.view.is_one_vs_rest else adapter.compute_min_pair_scores(values)


def _choose_grid_resolution(projection: PlotProjection) -> int:
    view, n_dimensions = projection.adapter.view, projection.points.shape[1]
    work_per_point = 1
    if not view.is_linear and view.kernel is not None:
        work_per_point += view.vectors.size + view.vectors.shape[1]
    max_resolution = int((MAX_GRID_WORK / work_per_point) ** (1 / n_dimensions))
    return max(MIN_GRID_RESOLUTION, min(GRID_RESOLUTIONS[n_dimensions], max_resolution))


def _evaluate_grid(
    projection: PlotProjection, grid_axes: list[Array]
) -> tuple[Array, Array, Array]:
    """Return each grid point's predicted class, and per class its minimum pairwise score and its
    functional margin."""
    grid = np.stack(np.meshgrid(*grid_axes, indexing="ij"), axis=-1)
    adapter, results = projection.adapter, []
    for features in projection.iter_feature_batches(grid.reshape(-1, len(grid_axes))):
        values = adapter.view.compute_decision_values(features)
        class_values = (
            adapter.compute_min_pair_scores(values),
            _compute_class_margins(adapter, values),
        )
        results.append((adapter.predict_class_indices(features), *class_values))
    regions, scores, margins = (
        np.concatenate(arrays, axis=-1) for arrays in zip(*results, strict=True)
    )
    shape = grid.shape[:-1]
    return (
        regions.reshape(shape).astype(int),
        scores.reshape(-1, *shape),
        margins.reshape(-1, *shape),
    )


def _set_camera_angle(ax: Any, points: Array, labels: Array) -> None:
    """View at a right angle to the direction between the class means, to avoid occlusion."""
    ranges = [upper - lower for lower, upper in projections.compute_limits(points)]
    scaled = (points - np.nanmin(points, axis=0)) / ranges
    means = np.array([np.nanmean(scaled[labels == label, :2], axis=0) for label in set(labels)])
    dx, dy = np.linalg.svd(np.nan_to_num(means - means.mean(axis=0)))[2][0]
    azimuth = np.degrees(np.arctan2(dy, dx)) + 90
    quadrant, angle = divmod(azimuth % 180 - 180, 90)
    # The angle is clipped, because a view along an axis shows no depth.
    ax.view_init(elev=18, azim=90 * quadrant + np.clip(angle, 20, 70))


def _draw_regions(
    ax: Any, grid_axes: list[Array], regions: Array, scores: Array, margins: Any
) -> list[Any]:
    tints = np.array([style.get_tint(class_index) for class_index in range(regions.max() + 1)])
    extent = [limit for coordinates in grid_axes for limit in (coordinates[0], coordinates[-1])]
    ax.imshow(tints[regions.T], extent=extent, origin="lower", aspect="auto", zorder=0)
    handles = {}
    for name, level, fields in ("boundary", 0, scores[len(scores) == 2 :]), ("margin", 1, margins):
        line_style = style.DASHED if level else style.SOLID
        for class_index, field in enumerate(fields):
            field = np.ma.masked_where(level > 0 and regions != class_index, field)
            if field.count() and field.min() < level < field.max():
                contour_style = {f"{key}s": value for key, value in line_style.items()}
                ax.contour(*grid_axes, field.T, [level], zorder=5, **contour_style).set_gid(name)
                handles[name] = style.make_line_handle(name, line_style)
    return list(handles.values())


def _draw_surfaces(ax: Any, grid_axes: list[Array], scores: Array) -> list[Any]:
    for class_index, field in enumerate(scores):
        color = style.get_color(class_index) if len(scores) > 1 else style.GRAY
        if len(faces := compute_zero_isosurface(field, grid_axes)):
            face_style = {"facecolors": color, "edgecolors": (0, 0, 0, 0.06), "linewidths": 0.3}
            surface = Poly3DCollection(faces, gid="boundary", **face_style)
            surface.set_facecolor((color, 0.25))
            ax.add_collection3d(surface)
    ax.locator_params(nbins=5)
    return [Patch(color=style.GRAY, alpha=0.3, label="boundary")]
