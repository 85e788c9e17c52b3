"""Errors for parameter values with which the training rows admit no model."""

import dataclasses
import functools
from typing import Any, ClassVar


@dataclasses.dataclass(eq=False, kw_only=True)
class NoSolutionError(ValueError):
    """`classes` holds the labels of the class pair, or None for a problem over all the rows."""

    classes: tuple[Any, Any] | None = None

    template: ClassVar[str]

    def __post_init__(self) -> None:
        subject = "These rows"
        if self.classes is not None:
            subject = "Classes {!r} and {!r}".format(*self.classes)
        super().__init__(self.format_message(subject))

    def __reduce__(self) -> tuple[Any, ...]:
        """The default would pass the message to the constructor, rather than the fields."""
        return functools.partial(type(self), **dataclasses.asdict(self)), (), vars(self)

    def format_message(self, subject: str) -> str:
        """Return the message, with `subject` as the plural name of the rows."""
        return self.template.format(subject=subject, **vars(self))


class NotSeparableError(NoSolutionError):
    template = (
        "{subject} are not separable with this kernel, or only by a margin too narrow for float64. "
        "Allow violations with a finite C or a budget above 0, or try another kernel."
    )


class InfeasibleTubeError(NoSolutionError):
    template = (
        "{subject} do not all lie within epsilon of any function of this kernel, as C=inf "
        "requires. Use a finite C, or a larger epsilon."
    )


@dataclasses.dataclass(eq=False, kw_only=True)
class NoMarginError(NoSolutionError):
    max_nu: float

    template = (
        "{subject} have no margin with this kernel for any nu: even at nu={max_nu:.3g}, the "
        "largest feasible value, w is 0 to within rounding. Try another kernel."
    )


class NoUsableBudgetError(NoSolutionError):
    template = "{subject} are too alike for this kernel: no boundary has less slack than w = 0."


@dataclasses.dataclass(eq=False, kw_only=True)
class BudgetRangeError(NoSolutionError):
    """The usable budgets are those from `min_budget` to below `max_budget`."""

    budget: float
    min_budget: float
    max_budget: float

    template = "{subject} need a budget from {min_budget:g} to below {max_budget:g}; "


class BudgetTooSmallError(BudgetRangeError):
    template = BudgetRangeError.template + "budget={budget:g} is too small to meet."


class BudgetTooLargeError(BudgetRangeError):
    template = (
        BudgetRangeError.template + "budget={budget:g} is met by w = 0, which separates nothing."
    )
