"""widemargin explain, which processes the file in batches."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.automatic.base import AutoEstimator
from widemargin.automatic.summary import format_grid, format_number, format_printable
from widemargin.cli.csv_output import encode_csv_row
from widemargin.cli.model_input import (
    convert_cell,
    get_kept_columns,
    load_model,
    prepare_input,
    reject_format_conflicts,
)
from widemargin.cli.predict_command import open_output
from widemargin.engine.runtime.arrays import make_batches, to_dense
from widemargin.estimators.custom_kernels import take_rows
from widemargin.formats.readers.data_files import read_batches
from widemargin.formats.readers.sources import ReadOptions
from widemargin.inspection.attribution import explain
from widemargin.tables.cells import normalize_cell_text
from widemargin.tables.column_names import find_column
from widemargin.tables.column_types import NumberColumn

ROWS_PER_CHUNK = 500  # small, so that the first output appears quickly
_RESERVED_COLUMNS = (
    "row",
    "prediction",
    "against",
    "score",
    "baseline",
    "others",
    "exact",
    "columns",
)


class ExplainOptions(NamedTuple):
    row_ranges: list[range]  # numbered from 1; an empty list selects all rows
    top: int
    keep: list[str]
    output_format: str  # "table", "csv" or "json"


def write_explanations(
    model_path: Path,
    data_path: Path,
    output_path: Path | None,
    read_options: ReadOptions,
    options: ExplainOptions,
) -> None:
    model, metadata, read_options = load_model(model_path, read_options)
    options = options._replace(top=min(options.top, model.n_features_in_))
    last_row_number, n_read = max((row_range[-1] for row_range in options.row_ranges), default=0), 0
    with open_output(output_path) as stream, reject_format_conflicts(data_path):
        is_first = True
        for batch in read_batches(data_path, metadata.get("target"), read_options):
            X = prepare_input(model, batch.X, read_options)
            kept_columns = get_kept_columns(data_path, batch, options.keep, _RESERVED_COLUMNS)
            row_numbers = n_read + 1 + np.arange(X.shape[0])
            range_masks = [
                (row_numbers >= row_range.start) & (row_numbers < row_range.stop)
                for row_range in options.row_ranges
            ]
            row_indices = np.flatnonzero(
                np.any(range_masks, axis=0) if options.row_ranges else row_numbers
            )
            for chunk in make_batches(len(row_indices), ROWS_PER_CHUNK):
                explanations = _explain_predictions(
                    model, take_rows(X, row_indices[chunk]), options.top
                )
                for row_index, explanation in zip(row_indices[chunk], explanations, strict=True):
                    kept_values = {name: column[row_index] for name, column in kept_columns.items()}
                    record = {"row": int(row_numbers[row_index])} | kept_values | explanation
                    stream.write(_format_record(record, options, is_first))
                    is_first = False
            if (n_read := n_read + X.shape[0]) >= last_row_number > 0:
                break
        if n_read < last_row_number:
            raise ValueError(
                f"--rows asks for row {last_row_number:,}, and {data_path} has {n_read:,}."
            )


def _explain_predictions(model: Any, X: Any, top: int) -> Iterator[dict[str, Any]]:
    """Yield one record per row. A classifier's score is signed to favour the predicted class."""
    predictions, explanation = model.predict(X), explain(model, X, top=0)
    contributions = explanation.require_contributions()
    has_feature_names = hasattr(model, "feature_names_in_")
    for row_index, prediction in enumerate(predictions.tolist()):
        record, sign = {"prediction": prediction}, 1
        if explanation.classes is not None:
            first_class, second_class = explanation.classes[row_index].tolist()
            record["against"], sign = (
                (second_class, 1) if first_class == prediction else (first_class, -1)
            )
        values = sign * to_dense(contributions[[row_index]])[0]
        ranked_indices = np.argsort(-abs(values), kind="stable")[: np.count_nonzero(values)]
        columns = []
        for column_index in ranked_indices[:top]:
            name = explanation.feature_names[column_index]
            if isinstance(X, pd.DataFrame):
                index = find_column(X.columns.tolist(), name) if has_feature_names else column_index
                cell = None if index is None else X.iat[row_index, index]
            else:
                row = X[[row_index]].toarray()[0] if sparse.issparse(X) else X[row_index]
                cell = row[column_index]
            cell = _parse_cell(model, column_index, cell)
            columns.append(
                {"column": name, "value": cell, "contribution": float(values[column_index])}
            )
        yield record | {
            "score": float(sign * explanation.scores[row_index]),
            "baseline": float(sign * explanation.base_values[row_index]),
            "others": float(values[ranked_indices[top:]].sum()),
            "exact": explanation.is_exact,
            "columns": columns,
        }


def _parse_cell(model: Any, column_index: int, cell: Any) -> Any:
    """Return the number in a column of plain numbers, None if missing, and otherwise `cell`."""
    schema = model.preprocessor_.schema if isinstance(model, AutoEstimator) else []
    if schema and isinstance(cell, str):
        entry = schema[column_index]
        if type(entry) is NumberColumn and not (entry.units or entry.is_boolean):
            cell = cell if (number := entry.parse_cell(cell)) is None else number
        elif not entry.is_declared and not normalize_cell_text(cell):
            cell = None
    return None if pd.isna(cell) is True else convert_cell(cell)


def _format_record(record: dict[str, Any], options: ExplainOptions, is_first: bool) -> bytes:
    if options.output_format == "json":
        return f"{json.dumps(record, default=str)}\n".encode()
    if options.output_format == "table":
        return ("\n" * (not is_first) + _format_table(record)).encode()
    columns = record.pop("columns")
    fields = list(record.items())
    for rank in range(options.top):
        entry = columns[rank] if rank < len(columns) else {}
        fields += [
            (f"{key}_{rank + 1}", entry.get(key)) for key in ("column", "value", "contribution")
        ]
    header, row = zip(*fields, strict=True)
    return encode_csv_row(header) * is_first + encode_csv_row(row)


def _format_table(record: dict[str, Any]) -> str:
    kept_text = "".join(
        f", {format_printable(name)} {_format_cell(value)}"
        for name, value in record.items()
        if name not in _RESERVED_COLUMNS
    )
    heading = f"Row {record['row']}{kept_text}: {_format_cell(record['prediction'])}"
    heading += f" rather than {_format_cell(record['against'])}" if "against" in record else ""
    terms = [
        (entry["column"], entry["value"], entry["contribution"]) for entry in record["columns"]
    ]
    terms += [("other columns", "", record["others"])] * bool(record["others"])
    table = [
        [
            format_printable(name),
            _format_cell(cell),
            "+" * (contribution > 0) + format_number(contribution),
        ]
        for name, cell, contribution in terms
    ]
    table += [[name, "", format_number(record[name])] for name in ("baseline", "score")]
    return "\n".join([heading + " (estimated)" * (not record["exact"]), *format_grid(table), ""])


def _format_cell(cell: Any) -> str:
    return (
        "missing"
        if cell is None
        else format_printable(f"{cell:.10g}" if type(cell) is float else cell)
    )
