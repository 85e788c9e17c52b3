"""The column types. To add one, subclass `ColumnType` and list it in `COLUMN_TYPES`."""

from widemargin.tables.column_types.base import ColumnType, DroppedColumn
from widemargin.tables.column_types.categories import CategoryColumn
from widemargin.tables.column_types.dates import DateColumn
from widemargin.tables.column_types.durations import DurationColumn
from widemargin.tables.column_types.embeddings import EmbeddingColumn
from widemargin.tables.column_types.numbers import CodeColumn, NumberColumn
from widemargin.tables.column_types.texts import TextColumn

# Inference takes the first type that accepts a column.
COLUMN_TYPES: tuple[type[ColumnType], ...] = (
    DroppedColumn,
    EmbeddingColumn,
    DurationColumn,
    DateColumn,
    NumberColumn,
    CodeColumn,
    TextColumn,
    CategoryColumn,
)

__all__ = [
    "COLUMN_TYPES",
    "CategoryColumn",
    "CodeColumn",
    "ColumnType",
    "DateColumn",
    "DroppedColumn",
    "DurationColumn",
    "EmbeddingColumn",
    "NumberColumn",
    "TextColumn",
]
