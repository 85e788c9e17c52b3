"""Converts the command's column options to the `columns=` of the automatic estimators."""

from typing import Any

import pandas as pd

from widemargin.formats.readers.sources import ReadOptions
from widemargin.tables.column_names import find_column
from widemargin.tables.schema import infer_decimal_mark
from widemargin.tables.table import Table

Declarations = dict[str, dict[str, Any]]  # by column name, its options


def parse_declarations(
    columns_by_type: dict[str, list[str] | None],
    date_formats: list[str] | None,
    duration_formats: list[str] | None,
    units: list[str] | None,
) -> Declarations:
    entries: list[tuple[str, str, dict[str, Any]]] = [
        (f"--{type_name}", name, {"type": type_name})
        for type_name, names in columns_by_type.items()
        for name in names or ()
    ]
    for option, values, type_name in (
        ("--date-format", date_formats, "date"),
        ("--duration-format", duration_formats, "duration"),
        ("--unit", units, "number"),
    ):
        for value in values or ():
            name, _, setting = value.rpartition("=")
            if not name or not setting:
                raise ValueError(f"{option} takes a column, = and a value; got {value!r}.")
            options = {"unit": _parse_units(setting)} if option == "--unit" else {"format": setting}
            entries.append((option, name, {"type": type_name} | options))
    declarations: Declarations = {}
    first_options: dict[str, str] = {}
    for option, name, options in entries:
        first_option = first_options.setdefault(name, option)
        if declarations.setdefault(name, options)["type"] != options["type"]:
            raise ValueError(f"Column {name!r} is given to both {first_option} and {option}.")
        declarations[name] |= options
    return declarations


def _parse_units(text: str) -> dict[str, float]:
    """Parse a list such as k:1000,M:1e6. A unit without a factor has the factor 1."""
    pairs = (item.partition(":") for item in text.split(","))
    try:
        return {unit.strip(): float(factor or 1) for unit, _, factor in pairs}
    except ValueError:
        raise ValueError(f"--unit takes units such as k:1000,M:1e6; got {text!r}.") from None


def add_file_formats(
    declarations: Declarations, frame: pd.DataFrame, read_options: ReadOptions
) -> Declarations:
    """Apply --decimal and --day-first to each column of text, unless it has the other mark."""
    if not (file_formats := read_options.column_formats):
        return declarations
    names = frame.columns.tolist()
    result = {
        name if (index := find_column(names, name)) is None else names[index]: options
        for name, options in declarations.items()
    }
    for name, cells in frame.items():
        if cells.dtype.kind in "OU":
            formats = dict(file_formats)
            column_mark = infer_decimal_mark(Table({name: cells.array}))
            if column_mark not in (None, read_options.decimal):
                formats.pop("decimal", None)
            result[name] = formats | result.get(name, {})
    return result
