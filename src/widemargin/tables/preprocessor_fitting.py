"""Fitting a preprocessor to training rows, given the table's schema."""

import numpy as np
from sklearn.preprocessing import MaxAbsScaler

from widemargin.engine.runtime.arrays import Matrix
from widemargin.tables.column_types import ColumnType, DroppedColumn, NumberColumn
from widemargin.tables.column_types.base import FitOptions
from widemargin.tables.drift_detection import DriftReport
from widemargin.tables.notes import ColumnNote, ColumnReason, ColumnStatus
from widemargin.tables.numeric_encoder import SparseNumericEncoder
from widemargin.tables.numeric_fitting import fit_numeric_encoder
from widemargin.tables.preprocessor import Preprocessor
from widemargin.tables.table import Table


def fit_preprocessor(
    table: Table, schema: list[ColumnType], *, scale: bool, for_outliers: bool = False
) -> tuple[Preprocessor, Matrix]:
    """Return the fitted preprocessor and the features of `table`."""
    if table.is_wide_and_sparse:
        preprocessor = _fit_sparse_matrix(table, scale)
    else:
        preprocessor = _fit_columns(table, schema, FitOptions(scale, for_outliers))
    preprocessor.first_column_number = table.first_column_number
    features = preprocessor.encode_table(table, drift := DriftReport())
    preprocessor.training_anomaly_fractions = drift.fractions
    return preprocessor, features


def _fit_sparse_matrix(table: Table, scale: bool) -> Preprocessor:
    scales, description = None, "sparse numbers, left as they are"
    if scale and np.nanmax(np.abs(table.to_csr().data), initial=0) > 1:
        scales = MaxAbsScaler().fit(table.to_csr()).scale_
        description = "sparse numbers, each divided by its largest size"
    note = ColumnNote(f"all {table.n_columns:,}", ColumnStatus.USED, description)
    return Preprocessor(table.names, table.n_columns, [], SparseNumericEncoder(scales), [note])


def _fit_columns(table: Table, schema: list[ColumnType], options: FitOptions) -> Preprocessor:
    fitted, notes = [], []
    for entry in schema:
        if isinstance(result := entry.fit(table, options), ColumnReason):
            result = DroppedColumn(entry.column, result.value), result.value
        status = ColumnStatus.USED if result[0].is_used else ColumnStatus.DROPPED
        fitted.append(result[0])
        notes.append(ColumnNote(table.get_column_name(entry.column), status, result[1]))
    if not any(entry.is_used for entry in fitted):
        reasons = "; ".join(
            f"{table.format_column_label(column)} {note.format_text()}"
            for column, note in enumerate(notes[:5])
        )
        raise ValueError(f"No column of these {table.n_rows} sample(s) is usable: {reasons}.")
    encoder = None
    if columns := [entry.column for entry in fitted if isinstance(entry, NumberColumn)]:
        encoder, descriptions = fit_numeric_encoder(table, np.array(columns), fitted, options)
        for column, description in zip(columns, descriptions, strict=True):
            notes[column].description = description + notes[column].description
    if sum(entry.is_used for entry in fitted) > 1:
        fitted = [entry.weight_for_mixed_table() for entry in fitted]
    return Preprocessor(table.names, table.n_columns, fitted, encoder, notes)
