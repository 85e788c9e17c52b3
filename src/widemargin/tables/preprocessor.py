"""The fitted preprocessor, which applies a table's schema to turn raw rows into features."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.tables.column_types import ColumnType
from widemargin.tables.column_types.base import ScalarColumn
from widemargin.tables.drift_detection import AnomalyFractions, DriftReport
from widemargin.tables.notes import ColumnNote, ColumnStatus
from widemargin.tables.numeric_encoder import NumericEncoder, SparseNumericEncoder
from widemargin.tables.piecewise_linear import PiecewiseLinearTransform
from widemargin.tables.table import Table


def project_features(encoded: Matrix, projection: Matrix | None) -> Matrix:
    if projection is None:
        return encoded
    # `projection` is sparse, so that a row's rounding does not depend on its batch as with BLAS.
    product = encoded @ projection
    return np.ascontiguousarray(product) if isinstance(product, np.ndarray) else product


@dataclasses.dataclass
class Preprocessor:
    column_names: list[str] | None
    n_columns: int
    schema: list[ColumnType]  # one entry per column; empty for a wide sparse matrix
    numeric_encoder: NumericEncoder | SparseNumericEncoder | None  # its features come first
    notes: list[ColumnNote]
    first_column_number: int = 0  # the number of the first column, if the columns have no names
    training_anomaly_fractions: AnomalyFractions = dataclasses.field(default_factory=dict)
    feature_transform: PiecewiseLinearTransform | None = None  # `encode_table` applies it last
    projection: Matrix | None = None  # the projection by which the encoded features are multiplied

    @lazy_property
    def used_columns(self) -> list[int]:
        return [entry.column for entry in self.schema if entry.is_used]

    @lazy_property
    def encoded_types(self) -> list[ColumnType]:
        """The entries of `schema` that have features of their own, in feature order."""
        return [entry for entry in self.schema if entry.feature_count]

    @property
    def is_identity(self) -> bool:
        encoder = self.numeric_encoder
        if self.encoded_types or self.feature_transform or self.projection is not None:
            return False
        if isinstance(encoder, SparseNumericEncoder):
            return encoder.scales is None
        return (
            encoder is not None
            and len(encoder.columns) == self.n_columns
            and not (
                len(encoder.asinh_indices)
                or len(encoder.indicator_indices)
                or encoder.centers.any()
            )
            and bool((encoder.scales == 1).all())
        )

    def get_unpruned_source_columns(self) -> Array:
        """Like `get_source_columns`, for the features before `feature_transform`."""
        if isinstance(self.numeric_encoder, SparseNumericEncoder):
            return np.arange(self.n_columns)
        blocks = [self.numeric_encoder.source_columns] if self.numeric_encoder else []
        blocks += [np.full(entry.feature_count, entry.column) for entry in self.encoded_types]
        return np.concatenate(blocks).astype(np.intp)

    def get_source_columns(self) -> Array:
        """Return the index of the table column that each encoded feature comes from."""
        sources = self.get_unpruned_source_columns()
        return (
            sources[self.feature_transform.feature_indices] if self.feature_transform else sources
        )

    def override_options(self, options: dict[str, Any]) -> "Preprocessor":
        """Return a copy that parses by the given "decimal" or "day_first"."""
        schema = [entry.override_options(options) for entry in self.schema]
        return dataclasses.replace(self, schema=schema)

    def attach_learned_kernel(
        self, transform: PiecewiseLinearTransform, projection: Matrix | None
    ) -> "Preprocessor":
        """Return a copy with a learned kernel's transform and projection, and updated notes."""
        preprocessor = dataclasses.replace(self, feature_transform=transform, projection=projection)
        if self.schema:
            pruned = set(self.used_columns) - set(preprocessor.get_source_columns().tolist())
            preprocessor.notes = [
                dataclasses.replace(note, status=ColumnStatus.PRUNED) if column in pruned else note
                for column, note in enumerate(self.notes)
            ]
        return preprocessor

    def encode_table(self, table: Table, drift: DriftReport | None = None) -> Matrix:
        """Return the features before the projection, and record anomalous cells in `drift`."""
        table.align_columns(self.column_names, self.n_columns, self.used_columns)
        drift, encoder = drift or DriftReport(), self.numeric_encoder
        blocks = [encoder.encode(table, self.schema, drift)] if encoder else []
        blocks += [entry.encode(table, drift) for entry in self.encoded_types]
        if len(blocks) == 1:
            features = blocks[0]
        elif all(isinstance(block, np.ndarray) for block in blocks):
            features = np.concatenate(blocks, axis=1)
        else:
            features = sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
        return self.feature_transform.transform(features) if self.feature_transform else features

    def format_conflict_warning(self, table: Table, drift: DriftReport) -> str | None:
        """Describe a batch whose ambiguous cells may not follow the conventions of training."""
        for column, opposite_cell in drift.opposite_cells.items():
            for entry in self.schema:
                if (
                    isinstance(entry, ScalarColumn)
                    and entry.type_name == self.schema[column].type_name
                    and (cell := entry.find_ambiguous_cell(table)) is not None
                ):
                    return (
                        f"{opposite_cell!r} in column {table.format_column_label(column)} "
                        f"contradicts the training format. By that format, {cell!r} in column "
                        f"{table.format_column_label(entry.column)} is a "
                        f"{entry.describe_format()}, which may be wrong."
                    )
        return None

    def transform_empty_row(self) -> Matrix:
        """Transform a row of missing cells, which raises if the stored arrays have wrong shapes."""
        shape = 1, self.n_columns
        is_sparse = isinstance(self.numeric_encoder, SparseNumericEncoder)
        return self.transform(
            Table(sparse.csr_array(shape) if is_sparse else np.broadcast_to(np.nan, shape))
        )

    def apply_projection(self, encoded: Matrix) -> Matrix:
        return project_features(encoded, self.projection)

    def transform(self, table: Table, drift: DriftReport | None = None) -> Matrix:
        """Return the inner estimator's input."""
        return self.apply_projection(self.encode_table(table, drift))
