"""Maps from rows to at most three plot coordinates, and from coordinates to a model's features."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, svds

from widemargin.engine.kernels.metrics import EUCLIDEAN
from widemargin.engine.runtime.arrays import Array, Matrix, make_batches, to_dense
from widemargin.estimators.custom_kernels import take_rows
from widemargin.inspection.contributions import BATCH_ELEMENTS
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.plot import style
from widemargin.tables.column_names import find_column
from widemargin.tables.column_types import CodeColumn, ColumnType, NumberColumn
from widemargin.tables.table import Table

MAX_POINTS = 2000
# Regions on a plane would mislead if they agreed with the full model on a smaller fraction of the
# rows, or of the outliers.
MIN_AGREEMENT, MIN_OUTLIER_AGREEMENT = 0.5, 0.8
MAX_BATCH_ROWS = 8192  # limits the memory of a batch's decision values when there are many classes


class PlottedRows(NamedTuple):
    """The rows to plot: all of them, or a seeded sample of `MAX_POINTS`."""

    row_indices: Array
    X: Any
    features: Matrix
    is_support: Array
    caption: str


class PlotProjection(NamedTuple):
    points: Array  # of shape (rows, dimensions)
    axis_labels: list[str]
    adapter: ModelAdapter
    to_features: Callable[[Array], Matrix]  # maps coordinates to the features of `adapter`
    caption: str = ""
    shows_regions: bool = True

    def iter_feature_batches(self, points: Array) -> Iterator[Matrix]:
        row_elements = self.to_features(points[:1]).size
        batch_size = min(MAX_BATCH_ROWS, BATCH_ELEMENTS / max(1, row_elements))
        return (self.to_features(points[batch]) for batch in make_batches(len(points), batch_size))


def sample_rows(adapter: ModelAdapter, X: Any) -> PlottedRows:
    if adapter.view.is_precomputed:
        raise ValueError("A model with kernel='precomputed' has no feature columns to plot.")
    X = X if hasattr(X, "shape") else np.asarray(X)
    features = adapter.compute_input_features(X)
    rows, caption = np.arange(features.shape[0]), ""
    is_support = np.zeros(len(rows), bool)
    if adapter.has_support_vectors and adapter.matches_support_vectors(features):
        is_support[adapter.support_indices] = True
    if len(rows) > MAX_POINTS:
        caption = f"A sample of {MAX_POINTS:,} of the {len(rows):,} rows."
        rows = np.sort(np.random.default_rng(0).choice(rows, MAX_POINTS, replace=False))
    return PlottedRows(
        rows, take_rows(X, rows), take_rows(features, rows), is_support[rows], caption
    )


def project_onto_columns(
    adapter: ModelAdapter, X: Any, requested: Sequence[Any] | None, max_dimensions: int
) -> PlotProjection | None:
    """Return a slice along the `requested` columns, with the others fixed at typical values.

    If `requested` is None, all columns are used. The result is then None if there are more than
    `max_dimensions`, or if one is not numeric.
    """
    if requested is None and X.shape[1] > max_dimensions:
        return None
    table = Table(X)
    names = table.names or adapter.make_default_names(table.n_columns)
    if requested is None:
        indices = list(range(len(names)))
    elif 1 <= len(requested) <= max_dimensions:
        indices = [_resolve_column_index(names, key) for key in requested]
    else:
        raise ValueError(
            f"features must name from 1 to {max_dimensions} columns; got {list(requested)!r}."
        )
    schema = _get_schema(adapter, table)
    columns = [_read_numeric_column(table, index, schema.get(index)) for index in indices]
    non_numeric = [names[i] for i, column in zip(indices, columns, strict=True) if column is None]
    if non_numeric:
        if requested is None:
            return None
        raise ValueError(f"Only numeric columns can be plotted, and {non_numeric[0]!r} is not one.")
    typical_row = _compute_typical_row(X, table, schema)

    def to_features(coordinates: Array) -> Matrix:
        n_points = len(coordinates)
        if sparse.issparse(typical_row):
            indptr = np.arange(n_points + 1) * len(indices)
            csr_arrays = coordinates.ravel(), np.tile(indices, n_points), indptr
            grid = sparse.csr_array(csr_arrays, (n_points, typical_row.shape[1]))
            return adapter.clip_to_kernel_domain(adapter.compute_input_features(grid))
        grid = take_rows(typical_row, np.zeros(n_points, np.intp))
        for index, values in zip(indices, coordinates.T, strict=True):
            if isinstance(grid, pd.DataFrame):
                grid.isetitem(index, values)
            else:
                grid[:, index] = values
        return adapter.clip_to_kernel_domain(adapter.compute_input_features(grid))

    fixed_value = "zero" if sparse.issparse(X) else "their median or commonest value"
    caption = f"A slice: the other columns are held at {fixed_value}." * (len(indices) < len(names))
    axis_labels = [style.format_name(names[index]) for index in indices]
    return PlotProjection(np.array(columns).T, axis_labels, adapter, to_features, caption)


def _resolve_column_index(names: list[str], key: Any) -> int:
    if isinstance(key, int | np.integer) and -len(names) <= key < len(names):
        return int(key) % len(names)
    if (index := find_column(names, key)) is None:
        raise ValueError(f"X has no column {key!r}; its first columns are {names[:20]}.")
    return index


def _get_schema(adapter: ModelAdapter, table: Table) -> dict[int, ColumnType]:
    """Return an automatic model's types of the columns that it uses, by their index in `table`."""
    if (preprocessor := adapter.input_preprocessor) is None:
        return {}
    schema, names = {}, preprocessor.column_names
    for entry in filter(lambda entry: entry.is_used, preprocessor.schema):
        index = (
            find_column(table.names, names[entry.column]) if names and table.names else entry.column
        )
        if index is not None:
            schema[index] = dataclasses.replace(entry, column=index)
    return schema


def _read_numeric_column(table: Table, index: int, entry: ColumnType | None) -> Array | None:
    """Return the column as floats, or None if it is not mostly numeric."""
    if sparse.issparse(table.cells):
        return to_dense(table.cells[:, [index]])[:, 0]
    if entry is None:
        if table.get_column(index).dtype.kind == "M" or table.is_categorical(index):
            return None
        entry = NumberColumn(index)
    if not isinstance(entry, NumberColumn):
        return None
    values, unparsed = entry.parse_column(table)
    return values if 2 * len(unparsed) < len(values) and not np.isnan(values).all() else None


def _compute_typical_row(X: Any, table: Table, schema: dict[int, ColumnType]) -> Any:
    """Return each numeric column's median and each other column's mode; zeros if `X` is sparse."""
    if sparse.issparse(X):
        return sparse.csr_array((1, X.shape[1]))
    if isinstance(X, np.ndarray) and X.dtype.kind in "fiub":
        return np.nanmedian(X.astype(np.float64), axis=0, keepdims=True)
    frame = pd.DataFrame(X).infer_objects()
    row = frame.iloc[:1].copy()
    for index, (_, column) in enumerate(frame.items()):
        entry = schema.get(index)
        if entry is None and column.dtype.kind in "fiu":
            row.isetitem(index, [column.median()])
        elif isinstance(entry, NumberColumn) and not isinstance(entry, CodeColumn):
            row.isetitem(index, [pd.Series(entry.parse_column(table).values).median()])
        else:
            keys = entry.compute_sort_keys(table) if entry else column.astype(str).to_numpy()
            counts = pd.Series(keys).map(pd.Series(keys).value_counts()) * column.notna().to_numpy()
            row.isetitem(index, column.iloc[[counts.fillna(0).argmax()]].array)
    return row if isinstance(X, pd.DataFrame) else row.to_numpy(object)


def project_onto_plane(adapter: ModelAdapter, features: Matrix) -> PlotProjection:
    """Project onto the plane through the mean row along which the predictions differ most."""
    features = features if sparse.issparse(features) else to_dense(features)
    origin, y_pred = to_dense(features.mean(axis=0)).ravel(), adapter.estimator.predict(features)
    directions, description = np.empty((0, len(origin))), "the two principal components"
    if adapter.view.is_linear and len(adapter.classes) <= 2:
        directions, description = (
            to_dense(adapter.view.get_weight_vectors()),
            "the boundary's normal",
        )
    elif adapter.is_classifier:
        one_hot = (y_pred == np.unique(y_pred)[:, None]).astype(float)
        class_sizes = one_hot.sum(axis=1, keepdims=True)
        means = np.sqrt(class_sizes) * (one_hot @ features / class_sizes - origin)
        directions = np.linalg.svd(means, full_matrices=False)[2][: min(2, len(means) - 1)]
        if len(directions):
            description = "the directions that part the classes' means"
    basis = _complete_basis(directions, features, origin)
    points = features @ basis.T - basis @ origin
    # Zero any coordinate whose range is only rounding error.
    points[:, np.ptp(points, axis=0) < 1e-9 * np.ptp(points)] = 0
    axis_labels = [_format_axis_label(adapter, direction) for direction in basis]
    projection = PlotProjection(points, axis_labels, *_restrict_to_plane(adapter, origin, basis))
    plane_predictions = map(
        projection.adapter.estimator.predict, projection.iter_feature_batches(points)
    )
    agrees = pd.Series(np.concatenate(list(plane_predictions)) == y_pred)
    description += " and a principal component" * (len(directions) == 1)
    caption = f"Projected along {description}. "
    class_agreement = agrees.groupby(y_pred).mean()
    if not adapter.is_classifier and class_agreement.get(-1, 1.0) < MIN_OUTLIER_AGREEMENT:
        caption += "Many outliers stand out in other directions, so no boundary is drawn."
        return projection._replace(caption=caption, shows_regions=False)
    agreement = agrees.mean()
    caption += f"The model on this plane agrees with the full one on {agreement:.0%} of the points"
    if agreement < MIN_AGREEMENT:
        caption += ", so no boundary is drawn."
        return projection._replace(caption=caption, shows_regions=False)
    # A small class has little effect on the overall agreement, so report it separately.
    if class_agreement.min() < agreement - 0.1:
        worst = style.format_name(class_agreement.idxmin()) if adapter.is_classifier else "outliers"
        caption += f", but on {class_agreement.min():.0%} of those that the full one calls {worst}"
    return projection._replace(caption=f"{caption}.")


def _complete_basis(directions: Array, features: Matrix, origin: Array) -> Array:
    """Return two orthonormal rows: `directions` first, then the leading principal components of
    their orthogonal complement."""
    q = np.linalg.qr(directions.T)[0]

    def matvec(vector: Array) -> Array:
        vector = vector.ravel() - q @ (q.T @ vector.ravel())
        return features @ vector - origin @ vector + 1e-30 * vector.sum()

    def rmatvec(vector: Array) -> Array:
        result = features.T @ vector.ravel() - origin * vector.sum()
        return result - q @ (q.T @ result)

    components = np.eye(2, len(origin))
    if len(directions) < 2 < min(features.shape):
        operator = LinearOperator(features.shape, matvec, rmatvec, dtype=np.float64)
        components = svds(operator, 2, tol=1e-4, random_state=0)[2][::-1]
    basis = np.linalg.qr(np.vstack([directions, components])[:2].T)[0].T
    basis *= np.sign(np.take_along_axis(basis, abs(basis).argmax(axis=1)[:, None], axis=1))
    return np.vstack([basis, np.zeros(len(origin))])[:2]


def _restrict_to_plane(
    adapter: ModelAdapter, origin: Array, basis: Array
) -> tuple[ModelAdapter, Callable[[Array], Array]]:
    """Return a model that equals `adapter` on the plane, and the map from coordinates to its input.

    If the kernel depends only on dot products or Euclidean distances, that model needs only three
    features, whatever the original number.
    """
    kernel = adapter.view.kernel
    if kernel is None or kernel.definition.metric is not EUCLIDEAN:
        return adapter, lambda points: adapter.clip_to_kernel_domain(origin + points @ basis)
    vectors = adapter.view.vectors
    reduced, third_feature = vectors @ np.vstack([basis, origin]).T, 1.0
    if kernel.definition.is_radial:  # A vector's third feature is its distance from the plane.
        reduced, third_feature = reduced - np.append(basis @ origin, 0), 0.0
        if sparse.issparse(vectors):
            squared_norms = to_dense(vectors.multiply(vectors).sum(axis=1)).ravel()
            squared_distances = squared_norms - 2 * reduced[:, 2] + origin @ origin
        else:
            squared_distances = ((vectors - origin) ** 2).sum(axis=1)
        reduced[:, 2] = np.sqrt(
            np.maximum(squared_distances - (reduced[:, :2] ** 2).sum(axis=1), 0)
        )
    plane_adapter = ModelAdapter(adapter.view.replace_vectors(reduced).estimator)
    return plane_adapter, lambda points: np.c_[points, np.full(len(points), third_feature)]


def _format_axis_label(adapter: ModelAdapter, direction: Array) -> str:
    names, fractions = adapter.input_names, np.bincount(adapter.source_columns, direction**2)
    first, second = np.argsort(-np.append(fractions, -1), kind="stable")[:2]
    if fractions[first] > 0.8 or second == len(fractions):
        return f"mostly {style.format_name(names[first])}"
    return f"a mix, led by {style.format_name(names[first])} and {style.format_name(names[second])}"


def compute_limits(points: Array) -> list[tuple[float, float]]:
    """Return the padded lower and upper axis limits of each coordinate."""
    lower, upper = np.nanmin(points, axis=0), np.nanmax(points, axis=0)
    padding = np.where(upper > lower, 0.08 * (upper - lower), 0.5)
    return list(zip(lower - padding, upper + padding, strict=True))
