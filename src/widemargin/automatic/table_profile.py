"""Profiling the whole table before any split: the column kinds, row groups and time order."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from widemargin.automatic.remarks import Remark, RemarkKind
from widemargin.automatic.sampling import RowSample
from widemargin.automatic.task import AutoTask, SupervisedTask
from widemargin.engine.runtime.arrays import Array
from widemargin.tables import cells, row_grouping
from widemargin.tables.column_types import (
    CategoryColumn,
    ColumnType,
    DateColumn,
    DroppedColumn,
    NumberColumn,
)
from widemargin.tables.identifier_detection import factorize_column
from widemargin.tables.notes import ColumnReason
from widemargin.tables.schema import infer_column
from widemargin.tables.table import Table

# One group is held out, and tuning needs two more.
MIN_GROUPS = 3
# A larger fraction of duplicates comes from a join or from resampling, and will not recur in new
# rows.
MAX_DUPLICATE_FRACTION = 0.5


class TableProfile(NamedTuple):
    columns: list[ColumnType]
    rows: RowSample
    remarks: list[Remark]
    identifiers: list[ColumnType]  # repeating identifiers, which the SVM does not get


def profile_table(
    table: Table,
    task: AutoTask,
    schema: list[ColumnType],
    groups: Any,
    time: Any,
) -> TableProfile:
    """`groups` is a label per row, a column name, or None."""
    rows, columns, remarks = task.rows, list(schema), []
    if np.isscalar(groups):
        column = _find_column(table, groups, "groups")
        groups = _parse_group_labels(table, columns[column])
        if not columns[column].is_requested:
            columns[column] = DroppedColumn(column, ColumnReason.GROUP_LABELS, is_declared=True)
    if groups is not None:
        groups = _encode_groups(groups, table.n_rows)
        remarks.append(Remark(RemarkKind.GIVEN_GROUPS, group_count=groups.max() + 1))
    if time is not None:
        column = _find_column(table, time, "time")
        times = _parse_times(table, schema[column], task.auto_estimator.columns or {})
        rows = dataclasses.replace(rows, times=times)
        remarks.append(Remark(RemarkKind.TIME_ORDER, column=table.format_column_label(column)))
    # With a time split, later rows may have known identifiers, so identifiers define no groups.
    targets = task.encode_targets(rows) if isinstance(task, SupervisedTask) else None
    grouping = row_grouping.find_row_groups(table, columns, groups, time is None, targets)
    rows = dataclasses.replace(rows, groups=grouping.groups)
    if grouping.has_only_duplicates and time is None:
        keys = pd.DataFrame({"group": rows.groups, "y": rows.y})
        is_duplicate = keys.duplicated(keep=False).to_numpy()
        if is_duplicate.mean() < MAX_DUPLICATE_FRACTION:
            rows = dataclasses.replace(rows, is_duplicate=is_duplicate)
    if grouping.duplicate_count:
        remarks.append(Remark(RemarkKind.DUPLICATE_ROWS, row_count=grouping.duplicate_count))
    if grouping.group_column is not None:
        remarks.append(
            Remark(
                RemarkKind.INFERRED_GROUPS, column=table.format_column_label(grouping.group_column)
            )
        )
    return TableProfile(grouping.columns, rows, remarks, grouping.identifiers)


def _find_column(table: Table, name: Any, parameter: str) -> int:
    if table.is_wide_and_sparse:
        raise ValueError(f"{parameter}={name!r} cannot name a column of a wide sparse matrix.")
    return table.get_column_index(name, parameter)


def _parse_group_labels(table: Table, entry: ColumnType) -> Array:
    """Numbers keep their cells, because float64 would round long identifiers."""
    if isinstance(entry, DateColumn):
        return entry.parse_column(table).values
    if isinstance(entry, CategoryColumn):
        names = entry.parse_column(table).values
        return np.where(names == "", np.nan, pd.factorize(names, sort=True)[0])
    return table.get_column(entry.column)


def _encode_groups(groups: Any, n_rows: int) -> Array:
    if isinstance(getattr(groups, "dtype", None), pd.CategoricalDtype):  # labels such as NA
        groups = np.where(pd.isna(groups), np.nan, pd.factorize(groups, sort=True)[0])
    labels = np.asarray(groups)
    if labels.shape != (n_rows,):
        raise ValueError(
            f"groups must be a column name, or have a label for each of the {n_rows} rows; got "
            f"shape {labels.shape}."
        )
    group_indices = factorize_column(labels)
    if (group_count := group_indices.max() + 1) < MIN_GROUPS:
        raise ValueError(
            f"groups has {group_count} distinct label(s), but tuning and a held-out score need at "
            f"least {MIN_GROUPS} groups."
        )
    return group_indices


def _parse_time_values(table: Table, entry: ColumnType, declarations: Mapping[Any, Any]) -> Array:
    """If the column is no feature, or a category, the declared format still applies."""
    column = entry.column
    if isinstance(entry, DateColumn | NumberColumn):
        return entry.parse_column(table).values
    options = {}
    for name, declaration in declarations.items():
        if isinstance(declaration, Mapping) and table.get_column_index(name, "columns") == column:
            options = {key: value for key, value in declaration.items() if key != "type"}
    untyped = table.replace_columns({column: table.get_column(column)})
    entry = infer_column(untyped, column, options)
    if not isinstance(entry, DateColumn | NumberColumn):
        entry = DateColumn(column)
    return entry.parse_column(untyped).values


def _parse_times(table: Table, entry: ColumnType, declarations: Mapping[Any, Any]) -> Array:
    """Numbers that order the rows. A row with a missing time counts as the earliest."""
    values = _parse_time_values(table, entry, declarations)
    if 2 * np.isnan(values).sum() > len(values) or pd.Series(values).nunique() < 2:
        raw, label = table.get_column(entry.column), table.format_column_label(entry.column)
        raise ValueError(
            f"time must name a non-constant column of dates or numbers, but {label} holds cells "
            f"such as {cells.normalize_cell_text(raw[0])!r}."
        )
    return np.where(np.isnan(values), np.nanmin(values), values)
