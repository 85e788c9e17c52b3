"""Illustration of a feature map: classes become linearly separable in one more dimension."""

from typing import Any

import numpy as np
from matplotlib.patches import Patch
from mpl_toolkits.mplot3d.art3d import Poly3DCollection
from sklearn.datasets import make_circles

from widemargin.estimators.classifiers import SVC
from widemargin.estimators.validation import check_features
from widemargin.plot import projections, style
from widemargin.plot.isosurface import compute_zero_isosurface

# Nearly a hard margin for data of unit variance, but still feasible if the classes overlap.
LIFT_C = 100.0


def lift(X: Any = None, y: Any = None, *, ax: Any = None, legend: bool = True) -> Any:
    """Plot two columns lifted to z = x² + y², the separating plane, and its boundary in (x, y).

    Parameters
    ----------
    X, y : two columns and two classes, optional
        By default, two concentric circles.
    ax : Matplotlib axes with ``projection="3d"``, optional
    legend : bool, default=True
    """
    if X is None:
        X, y = make_circles(160, noise=0.07, factor=0.4, random_state=0)
        y = np.array(["outer ring", "inner ring"])[y]
    names = [str(name) for name in getattr(X, "columns", "xy")]
    X, n_classes = check_features(SVC(), X, reset=True), len(np.unique(y))
    if X.shape[1] != 2 or n_classes != 2:
        raise ValueError(
            f"lift needs two columns and two classes; X has {X.shape[1]} and y has {n_classes}."
        )
    points = np.c_[X, (X**2).sum(axis=1)]
    model = SVC(kernel="linear", C=LIFT_C / (X.var() or 1)).fit(points, y)
    labels, ax = np.searchsorted(model.classes_, y), style.resolve_axes(ax, 3)

    limits = projections.compute_limits(points)
    grid_axes = [np.linspace(lower, upper, 12) for lower, upper in limits]
    grid = np.stack(np.meshgrid(*grid_axes, indexing="ij"), axis=-1)
    faces = compute_zero_isosurface(grid @ model.coef_[0] + model.intercept_, grid_axes)
    ax.add_collection3d(Poly3DCollection(faces, facecolors=(style.GRAY, 0.25), gid="boundary"))
    z_min = grid_axes[2][0] - 0.5 * np.ptp(grid_axes[2])
    grid_x, grid_y = np.meshgrid(*(np.linspace(lower, upper, 80) for lower, upper in limits[:2]))
    scores = np.dstack([grid_x, grid_y, grid_x**2 + grid_y**2]) @ model.coef_[0] + model.intercept_
    if scores.min() < 0 < scores.max():
        ax.contour(grid_x, grid_y, scores, [0], offset=z_min, colors=style.BLACK, linewidths=1.2)
    colors = [style.get_color(label) for label in labels]
    ax.scatter(*X.T, z_min, s=5, c=colors, alpha=0.35, linewidths=0, depthshade=False)

    handles = style.draw_points(ax, points, labels, model.classes_.tolist())
    handles += [Patch(color=style.GRAY, alpha=0.3, label="separating plane")]
    handles += [style.make_line_handle("its shadow", style.SOLID)]
    handles += style.circle_support_vectors(ax, points, np.isin(np.arange(len(X)), model.support_))
    ax.set_zlim(z_min, grid_axes[2][-1])
    ax.view_init(elev=14, azim=-58)
    ax.locator_params(nbins=4)
    z_label = f"z = {names[0]}² + {names[1]}²"
    z_label = z_label if len(z_label) <= style.TICK_WIDTH else "z = sum of squares"
    style.set_labels_and_title(ax, [*names, z_label], "A plane parts what no line can part below")
    if legend:
        style.add_legend(ax, handles)
    return ax
