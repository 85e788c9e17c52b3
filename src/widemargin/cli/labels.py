"""Normalises the labels of a file: detects missing ones, and merges spellings of one class."""

import collections
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from widemargin.automatic.summary import format_printable
from widemargin.engine.runtime.arrays import Array
from widemargin.tables import cells

# Only software writes these, so they are always missing. NA, ? or - may be a class name.
_MISSING_LABELS = frozenset(["", "nan", "NaN", "NaT", "<NA>", "#N/A", "\\N"])
# A label such as NA is ambiguous from this frequency on: missing labels are seldom more frequent,
# and classes are seldom rarer.
MIN_CLASS_FRACTION = 0.1
# If this many single letters occur in both cases, case is significant and not a typo such as y for
# Y. Chess notation, with six piece letters, is the smallest such alphabet.
MIN_ALPHABET_SIZE = 6
MAX_LISTED_LABELS = 5
_INTEGER_PATTERN = re.compile(r"[-+]?(0|[1-9]\d{0,14})(\.0*|,00?)?")


def normalize_spelling(cell: Any) -> str:
    text = unicodedata.normalize("NFC", cell).strip() if isinstance(cell, str) else None
    return cells.normalize_cell_text(cell) if text is None else text


def _fold_spelling(label: str) -> str:
    """Return a key that ignores letter case, character width and a period after a word."""
    return re.sub(r"(?<=[^\W\d])\.$", "", unicodedata.normalize("NFKC", label).casefold())


def _parse_integer_label(label: str) -> int:
    return int(re.split("[.,]", label)[0])


def get_label_cells(y: pd.Series) -> Array:
    return y.to_numpy() if y.dtype == np.float64 else y.to_numpy(object)


def convert_declared_labels(y: pd.Series) -> Array:
    """Return the labels verbatim, as integers only if each is the exact text of one."""
    texts = cells.apply_to_distinct(str, y.to_numpy(object))
    if all(
        _INTEGER_PATTERN.fullmatch(text) and str(_parse_integer_label(text)) == text
        for text in set(texts)
    ):
        return texts.astype(np.int64)
    return texts


def format_labels(labels: Any) -> str:
    names = [f"'{format_printable(label)}'" for label in labels]
    return ", ".join(names[:MAX_LISTED_LABELS]) + ", ..." * (len(names) > MAX_LISTED_LABELS)


def get_present_mask(y: Array, literal: bool | None, source: str) -> Array:
    """Return a mask of the rows that have a label.

    If `literal` is None, the other labels decide whether a label such as NA or - is a class.
    """
    if y.dtype.kind == "f":
        return ~np.isnan(y)
    spellings = cells.apply_to_distinct(normalize_spelling, y)
    counts = collections.Counter(spellings.tolist())
    regular_labels = [label for label in counts if cells.normalize_cell_text(label)]
    class_labels = set(regular_labels)
    for label in sorted(counts.keys() - class_labels - _MISSING_LABELS):
        if literal or (literal is None and _is_class(label, regular_labels, counts, source)):
            class_labels.add(label)
    return cells.apply_to_distinct(class_labels.__contains__, spellings).astype(bool)


def _is_class(
    label: str, regular_labels: list[str], counts: Mapping[str, int], source: str
) -> bool:
    n_numeric = sum(cells.parse_cell_number(other) is not None for other in regular_labels)
    if not regular_labels or 2 * n_numeric > len(regular_labels):
        return False
    if len(regular_labels) == 1 or (
        set(label) == {"-"} and any(set(other) == {"+"} for other in regular_labels)
    ):
        return True
    n_similar_codes = sum(
        len(other) == len(label) > 1 and other.isupper() for other in regular_labels
    )
    is_frequent = counts[label] >= MIN_CLASS_FRACTION * sum(counts.values())
    if 2 * n_similar_codes > len(regular_labels) or is_frequent:
        raise ValueError(
            f"{source}: the target is {label!r} in {counts[label]:,} rows, which could be a class "
            "or a missing label. Add --literal-labels to keep those rows as a class, or "
            "--no-literal-labels to leave them out."
        )
    return False


def parse_class_labels(y: Array, literal: bool | None, source: str) -> tuple[Array, dict[str, str]]:
    """Return the labels, as integers if all are integers and otherwise as text, and a mapping from
    each merged spelling to its class."""
    if y.dtype.kind == "f" and (y == y.round()).all() and np.abs(y).max(initial=0) < 1e15:
        return y.astype(np.int64), {}
    spellings = cells.apply_to_distinct(normalize_spelling, y)
    labels = [label for label, _ in collections.Counter(spellings.tolist()).most_common()]
    if all(map(_INTEGER_PATTERN.fullmatch, labels)):
        return cells.apply_to_distinct(_parse_integer_label, spellings).astype(np.int64), {}
    if literal:
        return spellings, {}
    _require_single_labels(labels, source)
    most_common_spellings = {_fold_spelling(label): label for label in reversed(labels)}
    names = {label: most_common_spellings[_fold_spelling(label)] for label in labels}
    merged = {label: name for label, name in names.items() if name != label}
    is_alphabet = sum(len(label) == 1 for label in merged) >= MIN_ALPHABET_SIZE
    if not merged or (literal is None and (is_alphabet or len(most_common_spellings) == 1)):
        return spellings, {}
    return cells.apply_to_distinct(names.get, spellings), merged


def _require_single_labels(labels: list[str], source: str) -> None:
    """Reject a multi-label target: one with a delimited list whose items are all labels too."""
    parts = {label: {part.strip(" []'\"") for part in re.split("[,;|]", label)} for label in labels}
    single_labels = {
        single for label_parts in parts.values() if len(label_parts) == 1 for single in label_parts
    }
    if multi_labels := [
        label
        for label, label_parts in parts.items()
        if len(label_parts) > 1 and label_parts <= single_labels
    ]:
        raise ValueError(
            f"{source}: the target is multi-label, as in {format_labels(multi_labels[:1])}. "
            "Train one model per label, or add --literal-labels to make each combination a class."
        )


def match_class_names(y: Array, classes: Array) -> Array:
    """Map each label to the name of the matching class in `classes`. An unmatched label keeps its
    name, and a missing label becomes ""."""
    spellings = list(map(normalize_spelling, classes.tolist()))
    normalized = [cells.normalize_cell_name(label) or label for label in spellings]
    names_by_folded = {_fold_spelling(name): name for name in normalized}
    names = dict(zip(spellings, normalized, strict=True))
    if len(set(normalized)) < len(classes):  # declared classes, such as 2.1 and 2.10
        names = {str(label): str(label) for label in classes.tolist()}

    def match_class_name(cell: Any) -> str:
        spelling, name = normalize_spelling(cell), cells.normalize_cell_name(cell)
        name = str(_parse_integer_label(spelling)) if _INTEGER_PATTERN.fullmatch(spelling) else name
        if isinstance(cell, str) and cell in names:
            return names[cell]
        return names.get(spelling) or names_by_folded.get(_fold_spelling(name or spelling), name)

    return cells.apply_to_distinct(match_class_name, y)
