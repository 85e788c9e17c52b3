"""Reading a sheet of a workbook. Each cell keeps its type."""

from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa

from widemargin.formats.readers.column_profiles import SAMPLE_ROWS
from widemargin.formats.readers.headers import find_header
from widemargin.formats.readers.row_filter import find_data_rows
from widemargin.formats.readers.sources import ReadOptions
from widemargin.tables.containers import convert_cells


def read_workbook(path: Path, stream: BinaryIO, options: ReadOptions) -> pd.DataFrame:
    rows = [list(map(_convert_cell, row)) for row in _read_sheet(path, stream, options.sheet)]
    texts = [["" if cell is None else str(cell) for cell in row] for row in rows]
    header = find_header(path, texts[:SAMPLE_ROWS], len(rows[0]) if rows else 0, options)
    if not (body := texts[header.n_rows :]):
        return pd.DataFrame()
    text_table = pa.table(list(map(pa.array, zip(*body, strict=True))), header.names)
    is_data = find_data_rows(path, header, text_table, options.comments)
    data_rows = [rows[header.n_rows + index] for index in is_data.nonzero()[0]]
    columns = [convert_cells(list(cells)) for cells in zip(*data_rows, strict=True)]
    return pd.DataFrame(dict(zip(header.names, columns, strict=False)))


def _read_sheet(path: Path, stream: BinaryIO, sheet_name: str | None) -> list[list[Any]]:
    """Return the rows of the named sheet, or else of the only visible sheet with a table."""
    import python_calamine as calamine

    try:
        workbook = calamine.CalamineWorkbook.from_filelike(stream)
        names = [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet
            and sheet.visible == calamine.SheetVisibleEnum.Visible
        ]
        if sheet_name is not None and sheet_name not in workbook.sheet_names:
            raise ValueError(f"{path} has no sheet {sheet_name!r}. Its sheets are {names}.")
        sheets = [
            workbook.get_sheet_by_name(name, load_merged_cells=False)
            for name in ([sheet_name] if sheet_name else names)
        ]
    except calamine.CalamineError as error:
        raise ValueError(f"{path} is not a readable workbook ({error}).") from None
    sheets = [sheet for sheet in sheets if sheet.height]
    tables = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1] or sheets
    if len(tables) > 1:
        names = [sheet.name for sheet in tables]
        raise ValueError(f"{path} has several sheets, {names}. Choose one with --sheet.")
    return tables[0].to_python(skip_empty_area=False) if tables else []


def _convert_cell(cell: Any) -> Any:
    """A workbook stores every number as a float."""
    if type(cell) is float:
        return int(cell) if cell.is_integer() and abs(cell) < 2**63 else cell
    return None if cell == "" else cell
