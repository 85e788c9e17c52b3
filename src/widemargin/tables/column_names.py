"""Matching column names: exactly, or else regardless of letter case and spacing."""

import collections
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any


def normalize_column_name(name: Any) -> str:
    """Return a key under which column names match regardless of case and spacing."""
    text = unicodedata.normalize("NFKC", str(name)).replace("_", " ")
    return " ".join(text.casefold().split())


def compact_column_name(name: Any) -> str:
    return normalize_column_name(name).replace(" ", "")


def format_label(label: Any) -> str:
    """Return the name of a column with any `label`. It is the name that Parquet stores."""
    if isinstance(label, tuple):
        return str(tuple(map(format_label, label)))
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _match_columns(names: Sequence[Any], requested: Sequence[Any]) -> list[int | None]:
    """Return the index in `names` of each `requested` name, or None if it is absent.

    Exact matches come first. The remaining columns may then match in any case and spacing.
    """
    indices: list[int | None] = [None] * len(requested)
    key_functions: list[Callable[[Any], Any]] = [
        lambda name: name,
        normalize_column_name,
        compact_column_name,
    ]
    for get_key in key_functions:
        if None not in indices:
            break
        matched_indices, candidates = set(indices), collections.defaultdict(list)
        for index, name in enumerate(names):
            if index not in matched_indices:
                candidates[get_key(name)].append(index)
        claimed_names: dict[Any, Any] = {}
        for position, name in enumerate(requested):
            if indices[position] is None and (matches := candidates.get(key := get_key(name))):
                if len(matches) > 1:
                    raise ValueError(f"More than one column is called {name!r}. Use unique names.")
                if (other := claimed_names.setdefault(key, name)) != name:
                    raise ValueError(f"Column {names[matches[0]]!r} is {other!r} or {name!r}.")
                indices[position] = matches[0]
    return indices


def find_column(names: Sequence[Any], name: Any, reserved: Sequence[Any] = ()) -> int | None:
    """Return the index of `name`: an exact match, or else one that ignores case and spacing.

    A column that has one of the `reserved` names matches only exactly.
    """
    return _match_columns(names, [name, *set(reserved).intersection(names)])[0]


def require_columns(
    names: Sequence[Any], required: Sequence[Any], reserved: Sequence[Any] = ()
) -> list[int]:
    """Return the index in `names` of each of the `required` columns, as `find_column` does."""
    other_names = set(reserved).intersection(names).difference(required)
    indices = _match_columns(names, [*required, *other_names])[: len(required)]
    if missing := [name for name, index in zip(required, indices, strict=True) if index is None]:
        raise ValueError(f"The model needs columns that are missing: {missing}.")
    return [index for index in indices if index is not None]
