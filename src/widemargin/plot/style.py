"""The style and layout of all plots. Classes differ in marker shape as well as in colour."""

import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import AutoLocator

from widemargin.automatic.summary import format_params, format_printable, get_relevant_params
from widemargin.engine.runtime.arrays import Array

# Okabe and Ito's colour-blind-safe palette, then three colours of Paul Tol's.
COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442"]
COLORS += ["#882255", "#999933", "#332288"]
MARKERS, BLACK, GRAY, HIGHLIGHT = "os^DvP<X>", "#222222", "#666666", COLORS[5]
FIGURE_INCHES, MAX_LEGEND_CLASSES = (5.6, 5.0), 30
# Names are wrapped, and are truncated only beyond this length.
MAX_NAME_LENGTH = 100
# Wrap widths in characters, which fit the narrowest figure. Titles and legend labels share one.
# TICK_WIDTH leaves space for the axes beside their tick labels.
LINE_WIDTH, TITLE_WIDTH, CAPTION_WIDTH, TICK_WIDTH = 40, 48, 56, 22
DIGITS_PER_INCH, SMALL_AXES_INCHES = 10, 3.0
# A figure with this gid was created for one plot, so its height may be increased to fit the text.
RESIZABLE_GID = "widemargin"
LEGEND_INCHES, TICK_LINE_INCHES, FRAME_INCHES = 0.5, 0.17, 1.8
# More marks than this would hide the points: circles are then faded, and slack lines omitted.
MAX_OVERLAY_MARKS = 300
SOLID = {"color": BLACK, "linewidth": 1.5, "linestyle": "solid"}
DASHED = {"color": GRAY, "linewidth": 1.0, "linestyle": "dashed"}


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_tint(index: int) -> Any:
    return 0.8 + 0.2 * np.array(to_rgb(get_color(index)))


def wrap_text(value: Any, width: int = LINE_WIDTH) -> str:
    """Wrap `value` to `width`, and escape each $, which Matplotlib would parse as mathtext."""
    text = str(value)
    # Upper-case letters and ideographs are wider than other characters.
    display_width = sum(
        2 if unicodedata.east_asian_width(c) in "WF" else 1.35 if c.isupper() else 1 for c in text
    )
    line_length = round(width * len(text) / display_width) if display_width else 1
    return textwrap.fill(text, line_length).replace("$", r"\$")


def format_name(label: Any) -> str:
    return format_printable(label, MAX_NAME_LENGTH)


def create_figure(inches: tuple[float, float]) -> Figure:
    """Return a resizable figure that is not registered with pyplot."""
    figure = Figure(inches, layout="constrained")
    figure.set_gid(RESIZABLE_GID)
    return figure


def _increase_height(figure: Any, inches: float) -> None:
    if figure.get_gid() == RESIZABLE_GID and inches > 0:
        figure.set_figheight(figure.get_figheight() + inches)


def set_row_labels(ax: Any, names: Sequence[Any]) -> None:
    """Label the y ticks 0, 1, 2 and so on, and make the figure tall enough for the labels."""
    labels = [wrap_text(format_name(label), TICK_WIDTH) for label in names]
    ax.set_yticks(range(len(labels)), labels, fontsize="small")
    n_lines = len(labels) * max((label.count("\n") + 1.2 for label in labels), default=0)
    required_inches = n_lines * TICK_LINE_INCHES + FRAME_INCHES
    _increase_height(ax.figure, required_inches - ax.figure.bbox.height / ax.figure.dpi)


def resolve_axes(ax: Any, n_dimensions: int = 2) -> Any:
    """Return `ax` after checking its projection, or new axes if `ax` is None."""
    if ax is None:
        from matplotlib import pyplot

        figure = pyplot.figure(figsize=FIGURE_INCHES, layout="constrained")
        figure.set_gid(RESIZABLE_GID)
        return figure.add_subplot(projection="3d" if n_dimensions == 3 else None)
    if (ax.name == "3d") != (n_dimensions == 3):
        expected = "projection='3d'" if n_dimensions == 3 else "a 2D projection"
        raise ValueError(
            f"ax must have {expected} for a plot in {n_dimensions} dimensions; got {ax.name!r}."
        )
    return ax


def format_model_title(estimator: Any) -> str:
    params = get_relevant_params(estimator)
    params.pop("loss", None)
    if np.ptp(fitted_nus := getattr(estimator, "nu_", 0.0)):
        params["nu"] = f"{np.min(fitted_nus):.3g} to {np.max(fitted_nus):.3g}"
    return f"{type(estimator).__name__}({format_params(params)})"


def _compute_marker_area(ax: Any, n_points: int) -> float:
    inches = ax.bbox.width / ax.figure.dpi
    return float(np.clip(110 * inches / np.sqrt(n_points), 7, 30))


def _scatter_without_shading(ax: Any, points: Array, **options: Any) -> None:
    ax.scatter(*points.T, **options, **({"depthshade": False} if ax.name == "3d" else {}))


def draw_points(ax: Any, points: Array, labels: Array, names: Sequence[Any]) -> list[Any]:
    """Draw one marker style per class. Return the legend handles, or none if there are more than
    `MAX_LEGEND_CLASSES`."""
    handles, area = [], _compute_marker_area(ax, len(points))
    edge_style = {"edgecolors": "white", "linewidths": 0.4}
    for index, label in enumerate(names):
        marker: Any = {"color": get_color(index), "marker": MARKERS[index % len(MARKERS)]}
        class_points = points[labels == index]
        _scatter_without_shading(ax, class_points, s=area, zorder=3, **edge_style, **marker)
        handles.append(
            Line2D([], [], linestyle="none", label=format_name(label), gid="class", **marker)
        )
    return handles if len(handles) <= MAX_LEGEND_CLASSES else []


def circle_support_vectors(ax: Any, points: Array, is_support: Array) -> list[Any]:
    """Return the legend handle in a list, which is empty if there are no support vectors."""
    if not is_support.any():
        return []
    area = _compute_marker_area(ax, len(points))
    _scatter_without_shading(
        ax,
        points[is_support],
        s=3.2 * area,
        alpha=min(1.0, MAX_OVERLAY_MARKS / is_support.sum()),
        gid="support-vectors",
        facecolors="none",
        edgecolors=BLACK,
        linewidths=0.3 + area / 60,
        zorder=4,
    )
    marker: Any = {"marker": "o", "markersize": 9, "markerfacecolor": "none", "color": BLACK}
    return [Line2D([], [], linestyle="none", label="support vector", **marker)]


def make_line_handle(label: str, line_style: dict[str, Any]) -> Any:
    return Line2D([], [], label=label, **line_style)


def add_legend(target: Any, handles: list[Any], max_columns: int = 4) -> None:
    """Add a legend to `target`, which is an axes or a figure.

    The legend goes below the plot if the figure has a layout engine and no other plot, and
    otherwise inside the axes. It has as many columns as fit, and omits the classes only if they
    do not fit.
    """
    figure = target.figure
    options: dict[str, Any] = {"fontsize": "small", "handletextpad": 0.5, "columnspacing": 1.4}
    is_only_plot = target is figure or len(figure.axes) == 1
    is_below = figure.get_layout_engine() is not None and is_only_plot
    if is_below:
        options |= {"loc": "outside lower center", "frameon": False}
    parent = figure if is_below else target
    labels = [wrap_text(handle.get_label(), TITLE_WIDTH) for handle in handles]
    for n_columns in range(max_columns if is_below else 1, 0, -1):
        artist = parent.legend(handles, labels, ncols=n_columns, framealpha=0.9, **options)
        box = artist.get_window_extent()
        if box.width <= 0.97 * parent.bbox.width or n_columns == 1:
            break
        artist.remove()
    non_class_handles = [handle for handle in handles if handle.get_gid() != "class"]
    if is_below and figure.get_gid() == RESIZABLE_GID:
        _increase_height(figure, box.height / figure.dpi - LEGEND_INCHES)
    elif len(non_class_handles) < len(handles) and (
        box.width > parent.bbox.width or box.height > parent.bbox.height / (1 + is_below)
    ):
        artist.remove()
        add_legend(target, non_class_handles, max_columns)


def set_labels_and_title(
    ax: Any, axis_labels: Sequence[str], title: str, caption: str = ""
) -> None:
    """Set the axis labels, title and caption, and make the figure tall enough for them.

    The texts are centred on the axes, so `wrap=True` wraps them further if the axes are off centre.
    """
    is_small = ax.name == "3d" or min(ax.bbox.size) < SMALL_AXES_INCHES * ax.figure.dpi
    labels = [wrap_text(label, TICK_WIDTH if is_small else LINE_WIDTH) for label in axis_labels]
    title, caption = wrap_text(title, TITLE_WIDTH), wrap_text(caption, CAPTION_WIDTH)
    for axis, label in zip("xyz", labels, strict=False):
        getattr(ax, f"set_{axis}label")(label, wrap=axis == "x" and ax.name != "3d")
    if ax.name == "3d":  # The layout engine reserves no space for 3D labels, so shrink the box.
        n_breaks = max(label.count("\n") for label in labels)
        ax.set_box_aspect(None, zoom=0.95 - 0.09 * n_breaks)
        for axis in ax.xaxis, ax.yaxis, ax.zaxis:
            axis.labelpad += 6 * axis.label.get_text().count("\n")
    ax.set_title(title, fontsize="medium", wrap=True)
    if ax.name != "3d" and isinstance(ax.xaxis.get_major_locator(), AutoLocator):
        # AutoLocator assumes about five digits per tick label, so longer labels need fewer ticks.
        max_length = max(map(len, ax.xaxis.get_major_formatter().format_ticks(ax.get_xticks())))
        if max_length > 4:
            width_in_digits = DIGITS_PER_INCH * ax.bbox.width / ax.figure.dpi
            ax.locator_params(axis="x", nbins=max(2, int(width_in_digits / (max_length + 2))))
    if caption:
        anchor = {"xy": (0.5, -0.08), "xycoords": "axes fraction"}
        if ax.name != "3d":
            anchor = {"xy": (0.5, 0), "xycoords": ax.xaxis.label}
        text_style = {"ha": "center", "va": "top", "fontsize": "small", "color": GRAY}
        offset = {"xytext": (0, -4), "textcoords": "offset points"}
        ax.annotate(caption, wrap=True, gid="caption", **anchor, **offset, **text_style)
    n_lines = (title + labels[0] + caption).count("\n")
    n_lines += 3 * (len(ax.get_ylabel()) > 0.8 * LINE_WIDTH)  # A long y label needs taller axes.
    _increase_height(ax.figure, n_lines * TICK_LINE_INCHES)
