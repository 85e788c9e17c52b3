"""The results of `margins`, and their text representations."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from widemargin.automatic.summary import (
    MAX_NAME_LENGTH,
    format_grid,
    format_number,
    format_printable,
)
from widemargin.engine.runtime.arrays import Array

CLASS_ROLES: tuple[str, ...] = (
    "outside the margin",
    "on the margin",
    "inside the margin",
    "misclassified",
)
TUBE_ROLES = ("inside the tube", "on the tube", "outside the tube")
OUTLIER_ROLES = ("inside the boundary", "on the boundary", "outside the boundary")
MAX_PRINTED_BOUNDARIES = 30


@dataclasses.dataclass(frozen=True, repr=False)
class Margin:
    """The geometry of one decision function f(x) = w . phi(x) + b.

    Attributes
    ----------
    name : str
    classes : tuple
        The positive class, then the negative class. A one-vs-rest function lists only the first.
    width : float
        2 / |w|. For a regression, the tube's 2 epsilon; for outliers, the boundary's distance
        from the origin of the feature space.
    norm : float
        |w|, in the kernel's feature space.
    primal_objective, dual_objective : float
        They are equal at the optimum. Both are NaN unless the model was fitted to exactly these
        rows. For outliers they are those of the fit, before any move of the boundary.
    rows : array
        The indices in X of the rows that this function applies to. The arrays below are aligned
        with it.
    multipliers : array
        alpha, which is above 0 for a support vector, and NaN unless the rows are the training
        rows. For a regression it is negative below the function.
    slacks : array
        The margin violation of f(x), or the distance by which y lies outside the tube.
    distances : array
        f(x) / |w|. For a regression, the residual y - f(x).
    roles : array of str
    """

    name: str
    classes: tuple[Any, ...]
    width: float
    norm: float
    primal_objective: float
    dual_objective: float
    rows: Array
    multipliers: Array
    slacks: Array
    distances: Array
    roles: Array
    role_names: tuple[str, ...]
    index: Any  # the index of X, including the rows that are not in `rows`

    @property
    def counts(self) -> dict[str, int]:
        """The number of rows in each role."""
        return {role: int(np.count_nonzero(self.roles == role)) for role in self.role_names}

    def to_frame(self) -> pd.DataFrame:
        """Return the multiplier, slack, distance and role of each row, with the index of X."""
        columns = {"multiplier": self.multipliers, "slack": self.slacks, "distance": self.distances}
        roles = pd.Categorical(self.roles, self.role_names, ordered=True)
        return pd.DataFrame(columns | {"role": roles}, self.index[self.rows])

    def format_statistics(self) -> dict[str, str]:
        """Return the summary statistics as text, without those that are NaN."""
        statistics = {
            "width": self.width,
            "primal objective": self.primal_objective,
            "dual objective": self.dual_objective,
            "support vectors": np.abs(np.sign(self.multipliers)).sum(),
        } | self.counts
        return {
            name: format_number(value, 7 if "objective" in name else 4 if name == "width" else 3)
            for name, value in statistics.items()
            if not np.isnan(value)
        }

    def __repr__(self) -> str:
        title = f"{self.name}, on {len(self.rows):,} rows"
        return "\n".join([title, *format_grid(list(self.format_statistics().items()))])


class Margins:
    """A `Margin` per pair of classes, or per class against the rest.

    Iterate over it, or index it by an integer, a pair of classes, or a tuple of one class. `width`,
    `primal_objective` and `dual_objective` are arrays with one element per `Margin`.
    """

    def __init__(self, margins: list[Margin]) -> None:
        self._parts = margins
        self.width = np.array([margin.width for margin in margins])
        self.primal_objective = np.array([margin.primal_objective for margin in margins])
        self.dual_objective = np.array([margin.dual_objective for margin in margins])

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Margin]:
        return iter(self._parts)

    def __getitem__(self, key: int | tuple[Any, ...]) -> Margin:
        if not isinstance(key, tuple):
            return self._parts[key]
        for margin in self._parts:
            if set(margin.classes) == set(key):
                return margin
        example = self._parts[0].classes
        raise KeyError(f"No boundary has the classes {key}; a valid key is {example}.")

    def to_frame(self) -> pd.DataFrame:
        """Return the concatenated frames of all boundaries, with a first column ``boundary``."""
        frames = [margin.to_frame() for margin in self]
        for margin, frame in zip(self, frames, strict=True):
            frame.insert(0, "boundary", margin.name)
        return pd.concat(frames)

    def __repr__(self) -> str:
        printed = {
            margin.name: margin.format_statistics()
            for margin in self._parts[:MAX_PRINTED_BOUNDARIES]
        }
        names = list(dict.fromkeys(name for statistics in printed.values() for name in statistics))
        header = ["", *map(format_column_header, names)]
        body = [
            [title, *(statistics.get(name, "") for name in names)]
            for title, statistics in printed.items()
        ]
        footer = [f"  and {len(self) - len(printed):,} more"] * (len(self) > len(printed))
        return "\n".join([f"{len(self):,} margins", *format_grid([header, *body]), *footer])


def format_column_header(statistic: str) -> str:
    """Shorten the name of a statistic or role for use as a column header."""
    return statistic.partition(" the ")[0].removesuffix(" objective")


def format_boundary_name(classes: tuple[Any, ...], max_length: int = MAX_NAME_LENGTH) -> str:
    return " vs ".join(format_printable(label, max_length) for label in (*classes, "the rest")[:2])
