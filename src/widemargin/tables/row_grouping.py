"""Finding groups of dependent rows: duplicates, and rows of one entity such as a customer."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from widemargin.engine.runtime.arrays import Array, make_batches
from widemargin.tables.column_types import ColumnType, DroppedColumn
from widemargin.tables.identifier_detection import (
    COMPARED_ROWS,
    MIN_GROUPS,
    estimate_target_effect,
    factorize_column,
    find_identifiers,
)
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table


class RowGroups(NamedTuple):
    groups: Array  # the group label of each row
    columns: list[ColumnType]  # the input types, with the detected identifiers dropped
    duplicate_count: int  # rows that duplicate an earlier row and share its group
    group_column: int | None  # the identifier that defines the groups, if one was inferred
    identifiers: list[ColumnType]  # the input types of the dropped identifiers whose values repeat
    has_only_duplicates: bool = False  # whether there are groups, and all consist of duplicates


def find_row_groups(
    table: Table,
    schema: list[ColumnType],
    groups: Array | None,
    infer_groups: bool,
    targets: Array | None = None,
) -> RowGroups:
    """Merge the sets of duplicate rows with `groups`.

    If `groups` is None and inference is enabled, an identifier column defines the groups.
    `targets` has a row per row of `table`: ranks, or an indicator per class.
    """
    duplicate_labels, group_column = _label_duplicates(table, schema), None
    first_rows = np.sort(np.unique(duplicate_labels, return_index=True)[1])
    n_duplicates = table.n_rows - len(first_rows)
    unique_rows = table.take_rows(first_rows) if n_duplicates else table
    unique_targets = None if targets is None else targets[first_rows]
    columns, identifiers = list(schema), []
    for column, is_label in find_identifiers(unique_rows, schema, unique_targets).items():
        if is_label:
            columns[column] = DroppedColumn(column, ColumnReason.IDENTIFIER)
        codes = factorize_column(table.get_column(column))
        if len(np.unique(codes[first_rows])) == len(first_rows):
            continue
        identifiers += [schema[column]] * is_label
        # Rows with unrelated targets leak nothing, and grouping them would only weaken the tuning.
        is_dependent = targets is None or estimate_target_effect(codes, targets)
        if groups is None and infer_groups and is_dependent:
            groups, group_column = codes, column
    if groups is None:
        return RowGroups(
            duplicate_labels, columns, n_duplicates, None, identifiers, n_duplicates > 0
        )
    merged = _merge_groups(groups, duplicate_labels)
    # If duplicates chain many groups into a very large one, they are coincidences.
    if np.bincount(merged).max() > max(2 * np.bincount(groups).max(), len(merged) / 20):
        return RowGroups(groups, columns, 0, group_column, identifiers)
    return RowGroups(merged, columns, n_duplicates, group_column, identifiers)


def _merge_groups(first: Array, second: Array) -> Array:
    """Return labels under which rows with an equal label in `first` or `second` share a group."""
    size = first.max() + second.max() + 2
    edges = sparse.coo_array((np.ones(len(first)), (first, first.max() + 1 + second)), (size, size))
    return connected_components(edges, directed=False)[1][first]


def _label_duplicates(table: Table, columns: list[ColumnType]) -> Array:
    """Return a label per row that is equal for duplicate rows.

    If the columns have so few values that rows are equal by chance, each row gets a unique label,
    because new rows will duplicate training rows too.
    """
    row_indices = np.arange(table.n_rows)
    used_columns = [column for column, spec in enumerate(columns) if spec.is_used]
    labels = pd.factorize(_hash_rows(table, columns, used_columns))[0]
    sizes = np.bincount(labels)
    if len(sizes) == table.n_rows or len(sizes) < MIN_GROUPS:
        return row_indices
    sample = table.take_rows(row_indices[:: table.n_rows // COMPARED_ROWS + 1])
    expected_duplicates = table.n_rows  # per row, if the columns are independent
    for column in used_columns:
        counts = np.unique(columns[column].compute_sort_keys(sample), return_counts=True)[1]
        expected_duplicates *= np.sum((counts / sample.n_rows) ** 2)
    if used_columns and expected_duplicates > 0.2 * np.mean(sizes[labels] - 1):
        return row_indices
    # A very frequent row, such as an empty one, is a common case and not a duplicated sample.
    is_frequent = sizes[labels] > max(MIN_GROUPS, table.n_rows / 50)
    return pd.factorize(np.where(is_frequent, -1 - row_indices, labels))[0]


def _hash_rows(table: Table, schema: list[ColumnType], columns: list[int]) -> Array:
    if table.is_wide_and_sparse:
        X = table.to_csr()
        terms = pd.util.hash_array(X.data.view(np.uint64) + X.indices.astype(np.uint64))
        return np.diff(np.r_[np.uint64(0), np.cumsum(terms)][X.indptr])
    hashes = np.zeros(table.n_rows, np.uint64)
    for batch in make_batches(len(columns), (1 << 22) / table.n_rows):
        indices = np.array(columns[batch])
        if (block := table.get_numeric_block(indices)) is None:
            keys = [schema[column].compute_sort_keys(table) for column in indices]
            block = np.stack(keys, axis=1)
        terms = np.ascontiguousarray(block).view(np.uint64) + indices.astype(np.uint64)
        hashes += pd.util.hash_array(terms.ravel()).reshape(terms.shape).sum(axis=1)
    return hashes
