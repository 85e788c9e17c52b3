"""The encoders that scale all the numeric columns of a table jointly."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.tables.column_types import ColumnType
from widemargin.tables.drift_detection import MISSING, OUT_OF_RANGE, DriftReport
from widemargin.tables.table import Table


def parse_numeric_columns(
    table: Table, columns: Array, schema: Sequence[ColumnType], drift: DriftReport
) -> Array:
    """Return a float64 block, with NaN for each missing or unparsable cell."""
    if (block := table.get_numeric_block(columns)) is None:
        block = np.empty((table.n_rows, len(columns)))
        for index, column in enumerate(columns.tolist()):
            block[:, index] = schema[column].parse_column(table, drift).values
    if (is_infinite := np.isinf(block)).any():
        index = int(np.argwhere(is_infinite)[0, 1])
        raise ValueError(
            f"Column {table.format_column_label(int(columns[index]))} holds infinity. "
            "Leave such cells empty, or give them a finite value."
        )
    return block


@dataclasses.dataclass
class NumericEncoder:
    """Imputes missing values, compresses heavy tails, standardizes, and adds missing indicators."""

    columns: Array
    fill_values: Array  # the value that is imputed in each column
    asinh_indices: Array  # indices into `columns` that are transformed by asinh((x - fill) / width)
    asinh_scales: Array
    centers: Array
    scales: Array
    indicator_indices: Array  # indices into `columns` that get a missing indicator
    drift_bounds: Array  # shape (2, columns); a value beyond them counts as out of range

    @property
    def source_columns(self) -> Array:
        return np.r_[self.columns, self.columns[self.indicator_indices]]

    def encode(self, table: Table, schema: Sequence[ColumnType], drift: DriftReport) -> Matrix:
        block = parse_numeric_columns(table, self.columns, schema, drift)
        is_missing = np.isnan(block)
        drift.record_anomaly(MISSING, self.columns, is_missing)
        is_out_of_range = (block < self.drift_bounds[0]) | (block > self.drift_bounds[1])
        drift.record_anomaly(OUT_OF_RANGE, self.columns, is_out_of_range)
        np.copyto(block, self.fill_values, where=is_missing)
        if len(self.asinh_indices):
            block[:, self.asinh_indices] = np.arcsinh(
                (block[:, self.asinh_indices] - self.fill_values[self.asinh_indices])
                / self.asinh_scales
            )
        block -= self.centers
        block /= self.scales
        return (
            np.hstack([block, is_missing[:, self.indicator_indices]])
            if len(self.indicator_indices)
            else block
        )


@dataclasses.dataclass
class SparseNumericEncoder:
    """Scales all the columns of a wide sparse matrix without centering, to preserve sparsity."""

    scales: Array | None

    def encode(self, table: Table, schema: Sequence[ColumnType], drift: DriftReport) -> Matrix:
        X = table.to_csr()
        if self.scales is None and not np.isnan(X.data).any():
            return X
        values = np.where(np.isnan(X.data), 0, X.data)
        values = values if self.scales is None else values / self.scales[X.indices]
        return sparse.csr_array((values, X.indices, X.indptr), X.shape)
