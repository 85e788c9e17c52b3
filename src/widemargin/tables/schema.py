"""Inferring a table's schema: one type and format per column, from all the training rows."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from widemargin.tables.column_types import (
    COLUMN_TYPES,
    CategoryColumn,
    CodeColumn,
    ColumnType,
    DroppedColumn,
    DurationColumn,
    NumberColumn,
)
from widemargin.tables.column_types.durations import HOURS_MINUTES, MINUTES_SECONDS
from widemargin.tables.column_types.texts import MIN_ROWS_FOR_IDENTIFIER
from widemargin.tables.decimal_marks import collect_decimal_evidence
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.training_column import TrainingColumn

_DECLARABLE_TYPES = {cls.type_name: cls for cls in COLUMN_TYPES if cls is not CodeColumn}


def _is_unit(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, str)
    return all(
        isinstance(unit, str) and isinstance(factor, int | float) for unit, factor in value.items()
    )


# Each option of a column: its validity test, the valid values, and the types that it applies to.
_OPTIONS: dict[str, tuple[Callable[[Any], bool], str, tuple[str, ...]]] = {
    "type": (list(_DECLARABLE_TYPES).__contains__, f"one of {list(_DECLARABLE_TYPES)}", ()),
    "decimal": ((".", ",").__contains__, "'.' or ','", ()),
    "day_first": (lambda value: isinstance(value, bool), "True or False", ()),
    "unit": (_is_unit, "a suffix, or a dict of each suffix's factor", ("number",)),
    "format": (
        lambda value: isinstance(value, str) and "%" in value,
        "a strptime format",
        ("date", "duration"),
    ),
}


def parse_column_options(name: Any, declaration: Any) -> dict[str, Any]:
    """Validate one entry of `columns=`, and return it as a dict with the type that it implies."""
    options = dict(declaration) if isinstance(declaration, Mapping) else {"type": declaration}
    for key, value in list(options.items()):
        if key not in _OPTIONS:
            raise ValueError(
                f"columns[{name!r}] has the option {key!r}; the options are {list(_OPTIONS)}."
            )
        is_valid, expected, type_names = _OPTIONS[key]
        if not is_valid(value):
            raise ValueError(f"In columns[{name!r}], {key} must be {expected}; got {value!r}.")
        if type_names and options.setdefault("type", type_names[0]) not in type_names:
            raise ValueError(
                f"In columns[{name!r}], {key} applies only to {' or '.join(type_names)}."
            )
    clock_formats = HOURS_MINUTES, MINUTES_SECONDS
    if (
        options.get("type") == "duration"
        and options.get("format", HOURS_MINUTES) not in clock_formats
    ):
        raise ValueError(
            f"In columns[{name!r}], a duration's format must be one of {clock_formats}."
        )
    return options


def infer_schema(
    table: Table, declarations: Mapping[Any, Any] | None, scale: bool
) -> list[ColumnType]:
    """Without `scale`, every numeric column stays numeric. A wide sparse matrix gives []."""
    if table.is_wide_and_sparse:
        if declarations:
            raise ValueError(
                "columns cannot be set for a wide sparse matrix, whose columns are all numeric."
            )
        return []
    _require_unique_names(table.names or [])
    options = {
        table.get_column_index(name, "columns"): parse_column_options(name, declaration)
        for name, declaration in (declarations or {}).items()
    }
    schema = list(map(_infer_type, _make_training_columns(table, options, scale)))
    counters = {entry.column for entry in schema if _is_row_counter(table, entry)}
    others = (entry for entry in schema if entry.is_used and entry.column not in counters)
    # If no other column varies, a row counter is the independent variable.
    if counters and any(len(np.unique(entry.compute_sort_keys(table))) > 1 for entry in others):
        for column in counters:
            schema[column] = DroppedColumn(column, ColumnReason.ROW_COUNTER)
    return schema


def infer_column(table: Table, index: int, declaration: Any = None) -> ColumnType:
    """Infer the type of a column that is not a feature, such as the target."""
    options = parse_column_options(table.get_column_name(index), declaration or {})
    entry = _infer_type(_make_training_columns(table, {index: options}, True)[index])
    return entry if entry.is_used else CategoryColumn(index)


def infer_decimal_mark(table: Table) -> str | None:
    """Return the mark that the table's columns prove; None if they prove both or neither."""
    columns = _make_training_columns(table, {}, True)
    return collect_decimal_evidence(columns, table.decimal_hint).decimal_mark


def convert_numeric_columns(table: Table, schema: list[ColumnType], groups: Any) -> Table:
    """Replace each text column that is entirely numbers by its values, so a fit parses it once.

    Labels keep their spelling: the column that `groups` names, and integers that float64 rounds.
    """
    converted = {}
    label_column = (
        table.get_column_index(groups, "groups") if schema and np.isscalar(groups) else None
    )
    for entry in schema:
        if type(entry) is NumberColumn and table.get_strings(entry.column) is not None:
            values, unparsable_rows = entry.parse_column(table)
            is_rounded = (abs(values) >= 2**53).any()
            if not (len(unparsable_rows) or is_rounded or entry.column == label_column):
                converted[entry.column] = values
    return table.replace_columns(converted) if converted else table


def drop_monotonic_columns(table: Table, schema: list[ColumnType]) -> list[ColumnType]:
    """Drop the numeric columns that are monotonic, such as an odometer or a Unix time."""
    filtered = list(schema)
    for entry in schema:
        if type(entry) in (NumberColumn, DurationColumn) and not entry.is_declared:
            steps = np.diff(entry.parse_column(table).values)
            minority_count, majority_count = sorted([np.sum(steps > 0), np.sum(steps < 0)])
            if majority_count >= MIN_ROWS_FOR_IDENTIFIER and minority_count <= majority_count / 100:
                filtered[entry.column] = DroppedColumn(entry.column, ColumnReason.ELAPSED_TIME)
    return filtered if any(entry.is_used for entry in filtered) else schema


def _require_unique_names(names: list[str]) -> None:
    if len(set(names)) < len(names):
        duplicate = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"More than one column is called {duplicate!r}. Use unique names.")


def _make_training_columns(
    table: Table, options: dict[int, dict[str, Any]], scale: bool
) -> list[TrainingColumn]:
    @functools.cache
    def get_decimal_evidence() -> Any:
        # Categories and dropped columns may hold identifiers, such as 10.1.
        numeric = [column for column in columns if column.options.get("type", "number") == "number"]
        return collect_decimal_evidence(numeric, table.decimal_hint)

    columns = [
        TrainingColumn(table, index, options.get(index, {}), get_decimal_evidence, scale)
        for index in range(table.n_columns)
    ]
    return columns


def _infer_type(column: TrainingColumn) -> ColumnType:
    candidates = list(_DECLARABLE_TYPES.values())
    if column.is_requested:
        candidates = [_DECLARABLE_TYPES[column.options["type"]]]
        if candidates == [NumberColumn] and "unit" not in column.options:
            candidates.insert(0, DurationColumn)
    elif column.table.is_categorical(column.index):
        candidates = [CategoryColumn]
    entry = next(entry for cls in candidates if (entry := cls.infer(column)))
    return (
        dataclasses.replace(entry, is_declared=True, is_requested=True)
        if column.is_requested
        else entry
    )


def _is_row_counter(table: Table, entry: ColumnType) -> bool:
    """Whether the column holds integers that are about linear in the row index.

    A measurement by which the table is sorted is not: it has ties, or is denser near its median.
    """
    if entry.is_declared or type(entry) not in (NumberColumn, CodeColumn):
        return False
    values = entry.parse_column(table).values
    values = values[np.isfinite(values)]
    if len(values) < MIN_ROWS_FOR_IDENTIFIER or (values != values.round()).any():
        return False
    steps = np.diff(values)
    if max(np.mean(steps > 0), np.mean(steps < 0)) < 0.98:
        return False
    is_regular = np.mean(steps == np.median(steps)) > 0.5
    return bool(is_regular or abs(np.corrcoef(values, np.arange(len(values)))[0, 1]) > 0.995)
