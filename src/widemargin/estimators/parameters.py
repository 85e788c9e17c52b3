"""The values that each constructor parameter may take."""

import math
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from widemargin.engine.backends import device
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES


class InvalidParameterError(ValueError, TypeError):
    """Like scikit-learn's error, this is both a ValueError and a TypeError."""


class ParameterRule(NamedTuple):
    description: str
    accepts: Callable[[Any], bool]

    def __or__(self, other: "ParameterRule") -> "ParameterRule":
        return ParameterRule(
            f"{self.description} or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
        )


def make_number_rule(description: str, accepts: Callable[[Any], bool]) -> ParameterRule:
    return ParameterRule(
        description, lambda value: isinstance(value, (float, int, Real)) and accepts(value)
    )


def make_integer_rule(description: str, accepts: Callable[[Any], bool]) -> ParameterRule:
    return ParameterRule(
        description, lambda value: isinstance(value, (int, Integral)) and accepts(value)
    )


def make_choice_rule(*options: str) -> ParameterRule:
    return ParameterRule(
        ", ".join(map(repr, options)), lambda value: isinstance(value, str) and value in options
    )


def to_list(values: Any) -> list[Any]:
    """Return `values` as a list; a scalar or a string becomes a list of one item."""
    return [values] if isinstance(values, str) or not np.iterable(values) else list(values)


def make_list_rule(rule: ParameterRule) -> ParameterRule:
    def accepts(values: Any) -> bool:
        return bool(to_list(values)) and all(map(rule.accepts, to_list(values)))

    return ParameterRule(f"a list in which each is {rule.description}", accepts)


def _is_device_name(value: Any) -> bool:
    return str(value) == "cpu" or device.DEVICE_NAME_PATTERN.fullmatch(str(value)) is not None


NONE = ParameterRule("None", lambda value: value is None)
BOOLEAN = ParameterRule("True, False", lambda value: isinstance(value, (bool, np.bool_)))
POSITIVE = make_number_rule("a finite number above 0", lambda value: 0 < value < math.inf)
NON_NEGATIVE = make_number_rule(
    "a finite number of at least 0", lambda value: 0 <= value < math.inf
)
COUNT = make_integer_rule("an integer of at least 0", lambda value: value >= 0)

RULES = {
    "C": make_number_rule("a number above 0", lambda value: value > 0),
    "break_ties": BOOLEAN,
    "budget": NON_NEGATIVE,
    "cache_size": make_number_rule("a number of megabytes above 0", lambda value: value > 0),
    "class_weight": NONE
    | make_choice_rule("balanced")
    | ParameterRule("a dict", lambda value: isinstance(value, dict)),
    "coef0": make_number_rule("a finite number", math.isfinite),
    "decision_function_shape": make_choice_rule("ovr", "ovo"),
    "degree": make_integer_rule("an integer from 0 to 1000", lambda value: 0 <= value <= 1000),
    "device": make_choice_rule("cpu", "dask")
    | ParameterRule("a GPU such as 'cuda' or 'cuda:1'", _is_device_name),
    "epsilon": NON_NEGATIVE,
    "gamma": make_choice_rule("scale", "auto") | NON_NEGATIVE,
    "kernel": make_choice_rule(*BUILTIN_KERNEL_NAMES, "precomputed")
    | ParameterRule("a callable", callable),
    "max_iter": make_integer_rule(
        "-1 (no limit) or an integer of at least 0", lambda value: value >= -1
    ),
    "max_time": NONE | make_number_rule("a number of seconds above 0", lambda value: value > 0),
    "n_jobs": NONE | make_integer_rule("an integer other than 0", lambda value: value != 0),
    "nu": make_number_rule("a number above 0 and at most 1", lambda value: 0 < value <= 1),
    # scikit-learn's own default, which arrives through its get_params(), is "deprecated".
    "probability": BOOLEAN | make_choice_rule("deprecated"),
    "random_state": NONE
    | make_integer_rule("an integer from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32)
    | ParameterRule("a RandomState", lambda value: isinstance(value, np.random.RandomState)),
    "shrinking": BOOLEAN | make_integer_rule("0, 1", lambda value: value in (0, 1)),
    "threshold": make_number_rule(
        "a finite number of at most 0", lambda value: -math.inf < value <= 0
    ),
    "tol": POSITIVE,
    "verbose": BOOLEAN | COUNT,
    "warm_start": BOOLEAN,
}


def resolve_seed(random_state: Any) -> int:
    """Return an integer seed; `random_state=None` gives 0."""
    is_generator = isinstance(random_state, np.random.RandomState)
    return random_state.randint(2**31) if is_generator else random_state or 0


def check_parameters(
    owner_name: str, values: Mapping[str, Any], rules: Mapping[str, ParameterRule]
) -> None:
    """Raise InvalidParameterError if an item of `values` violates its rule."""
    for name, value in values.items():
        if name in rules and not rules[name].accepts(value):
            raise InvalidParameterError(
                f"The {name!r} parameter of {owner_name} must be {rules[name].description}. "
                f"Got {value!r} instead."
            )
