"""The records of plain data that make up an automatic model, and that a model file may name."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from widemargin.automatic.decisions import DecisionRule
from widemargin.automatic.identifier_offsets import IdentifierOffsets
from widemargin.automatic.intervals import ConformalIntervals
from widemargin.automatic.target import TargetTransform
from widemargin.tables.column_types import COLUMN_TYPES
from widemargin.tables.notes import ColumnNote
from widemargin.tables.numeric_encoder import NumericEncoder, SparseNumericEncoder
from widemargin.tables.piecewise_linear import PiecewiseLinearTransform
from widemargin.tables.preprocessor import Preprocessor

RECORD_CLASSES: tuple[Any, ...] = (
    *(Preprocessor, NumericEncoder, SparseNumericEncoder, PiecewiseLinearTransform),
    *COLUMN_TYPES,
    *(ColumnNote, DecisionRule, TargetTransform, ConformalIntervals, IdentifierOffsets),
)


def check_no_nan(values: list[Any]) -> None:
    """Raise ValueError if any record among `values` holds NaN, at any depth."""
    for record in (value for value in values if isinstance(value, RECORD_CLASSES)):
        for field in dataclasses.fields(record):
            value = getattr(record, field.name)
            value = value.data if sparse.issparse(value) else value
            if isinstance(value, (list, *RECORD_CLASSES)):
                check_no_nan(value if isinstance(value, list) else [value])
            elif isinstance(value, float | np.ndarray) and np.isnan(value).any():
                raise ValueError(f"The model's {type(record).__name__} holds NaN in {field.name}.")
