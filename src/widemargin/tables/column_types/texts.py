"""Free text, which is encoded as tf-idf."""

import dataclasses
import re
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.engine.runtime.arrays import Array, Matrix
from widemargin.engine.runtime.lazy import lazy_property
from widemargin.tables import cells
from widemargin.tables.column_types.base import (
    MIXED_TABLE_NORM,
    ColumnType,
    DroppedColumn,
    FitOptions,
)
from widemargin.tables.drift_detection import MISSING, UNKNOWN, DriftReport
from widemargin.tables.notes import ColumnReason
from widemargin.tables.table import Table
from widemargin.tables.training_column import (
    TrainingColumn,
    apply_to_column,
    is_mostly_true,
    sample_distinct_cells,
)

if TYPE_CHECKING:
    from widemargin.formats.exporters.onnx_columns import ColumnInput

MAX_TERMS = 200_000
# A column is free text if its distinct cells average this many words, and it has many of them.
MIN_WORDS, MIN_DISTINCT_TEXTS = 2.5, 30
# If over this fraction of the cells occur only once, one-hot features generalize poorly.
MAX_SINGLETON_FRACTION = 0.25
# With fewer rows, unique values are no evidence that a column is an identifier.
MIN_ROWS_FOR_IDENTIFIER = 20
# Unique texts with this fraction of digits are serial numbers, not words.
MIN_SERIAL_DIGIT_FRACTION = 0.25
# Shorter texts have too few words in common, so they are encoded as character n-grams. Ideographic
# text has no spaces: it always uses character n-grams, and its length is measured in characters.
MIN_PROSE_WORDS, MIN_PROSE_LENGTH, FIRST_IDEOGRAPH = 5, 30, "\u2e80"
_SEPARATED_DIGITS = re.compile(r"\d[.,:/]\d")


@dataclasses.dataclass
class TextColumn(ColumnType):
    """Term frequencies are sublinear, and each row has the L2 norm `row_norm`."""

    type_name = "text"

    analyzer: str = "word"  # or "char_wb" for character n-grams
    ngram_range: tuple[int, int] = (1, 2)
    vocabulary: list[str] = dataclasses.field(default_factory=list)
    idf: Array = dataclasses.field(default_factory=lambda: np.empty(0))
    row_norm: float = 1.0

    def __post_init__(self) -> None:
        if len(self.vocabulary) != len(self.idf):
            raise ValueError(
                f"The model's {len(self.vocabulary)} terms and {len(self.idf)} idf weights "
                "do not agree."
            )

    @classmethod
    def infer(cls, column: TrainingColumn) -> ColumnType | None:
        texts, text_type = list(map(str, column.sample)), cls(column.index)
        if _is_ideographic(texts):
            text_type.analyzer = "char_wb"
        elif not _is_prose(texts):
            text_type.analyzer, text_type.ngram_range = "char_wb", (2, 4)
        if column.is_requested:
            return text_type
        names = apply_to_column(cells.normalize_category, column.table, column.index)
        counts = pd.Series(names, dtype=object).value_counts().drop("", errors="ignore")
        has_many_singletons = np.sum(counts == 1) > MAX_SINGLETON_FRACTION * counts.sum()
        has_words = texts and np.mean([len(text.split()) for text in texts]) >= MIN_WORDS
        if has_words and (has_many_singletons or len(counts) > MIN_DISTINCT_TEXTS):
            return text_type
        if not has_many_singletons or counts.sum() < MIN_ROWS_FOR_IDENTIFIER:
            return None
        digit_fraction = np.mean([sum(map(str.isdigit, text)) / len(text) for text in texts])
        # A separator between digits marks an amount or a time in an unknown format.
        is_serial = digit_fraction >= MIN_SERIAL_DIGIT_FRACTION and not is_mostly_true(
            _SEPARATED_DIGITS.search, texts
        )
        if column.table.n_columns == 1 or not is_serial:
            return text_type
        is_unique = 2 * len(counts) > counts.sum()
        return DroppedColumn(column.index, ColumnReason.IDENTIFIER) if is_unique else None

    def is_prose(self, table: Table) -> bool:
        return _is_prose(list(map(str, sample_distinct_cells(table, self.column))))

    def parse_cell(self, cell: Any) -> str:
        return cells.normalize_cell_text(cell)

    def fit(self, table: Table, options: FitOptions) -> tuple[Self, str] | ColumnReason:
        from sklearn.feature_extraction.text import TfidfVectorizer

        vectorizer = TfidfVectorizer(
            analyzer=self.analyzer, ngram_range=self.ngram_range, min_df=2, max_features=MAX_TERMS
        )
        try:
            vectorizer.fit(self.parse_column(table).values)
        except ValueError:
            return ColumnReason.NO_REPEATED_WORD
        terms = vectorizer.get_feature_names_out().tolist()
        term_type = "words and word pairs" if self.analyzer == "word" else "runs of characters"
        fitted = dataclasses.replace(self, vocabulary=terms, idf=vectorizer.idf_)
        return fitted, f"free text, as tf-idf of {len(terms):,} {term_type}"

    def weight_for_mixed_table(self) -> Self:
        return dataclasses.replace(self, row_norm=MIXED_TABLE_NORM)

    @property
    def feature_count(self) -> int:
        return len(self.vocabulary)

    @lazy_property
    def _vectorizer(self) -> Any:
        from sklearn.feature_extraction.text import CountVectorizer

        return CountVectorizer(
            vocabulary=self.vocabulary,
            dtype=np.float64,
            analyzer=self.analyzer,
            ngram_range=self.ngram_range,
        )

    def encode(self, table: Table, drift: DriftReport) -> Matrix:
        counts = self._vectorizer.transform(texts := self.parse_column(table).values)
        drift.record_anomaly(MISSING, [self.column], texts == "")
        drift.record_anomaly(UNKNOWN, [self.column], (np.diff(counts.indptr) == 0) & (texts != ""))
        counts.data = (1 + np.log(counts.data)) * self.idf[counts.indices]
        norms = np.sqrt(counts.power(2) @ np.ones(counts.shape[1]))
        counts.data *= self.row_norm / norms.repeat(np.diff(counts.indptr))
        return sparse.csr_array(counts)

    @property
    def onnx_kind(self) -> str:
        return "text"

    def add_onnx_features(self, source: "ColumnInput") -> str:
        op, counts = source.op, source.add_term_counts(self.vocabulary, self.analyzer == "word")
        X = op(
            "Mul", op("Add", op("Min", counts, 1.0), op("Log", op("Max", counts, 1.0))), self.idf
        )
        norm = op("Sqrt", op("MatMul", X, op("Reshape", X, [-1, 1])))
        return op("Mul", X, op("Div", float(self.row_norm), op("Max", norm, 1e-100)))


def _is_ideographic(texts: list[str]) -> bool:
    joined = "".join(texts)
    return 3 * sum(character >= FIRST_IDEOGRAPH for character in joined) > len(joined)


def _is_prose(texts: list[str]) -> bool:
    if _is_ideographic(texts):
        return sum(map(len, texts)) >= MIN_PROSE_LENGTH * len(texts)
    return sum(len(text.split()) for text in texts) >= MIN_PROSE_WORDS * max(len(texts), 1)
