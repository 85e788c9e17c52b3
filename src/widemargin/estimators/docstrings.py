"""Docstring sections that several estimators share."""

import inspect
import textwrap
from typing import TypeVar

from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, DEFINITIONS

ClassT = TypeVar("ClassT", bound=type)

KERNEL_NAMES = ", ".join(f'"{name}"' for name in BUILTIN_KERNEL_NAMES)


def _format_kernels_with(parameter: str) -> str:
    return ", ".join(f'"{kernel.name}"' for kernel in DEFINITIONS if parameter in kernel.parameters)


PARAMETERS = {
    "C": """float
        The cost of a margin violation. Larger values fit the training rows more closely.""",
    "nu": """float in (0, 1]
        An upper bound on the fraction of margin violations, and a lower bound on that of support
        vectors. NuSVC and OneClassSVM raise a value too small for a margin; see ``nu_``.""",
    "budget": """float
        The upper bound on the sum of a class pair's slacks, max(0, 1 - y f(x)).
        0 is a hard margin.""",
    "threshold": """float
        A row is excluded as an outlier if y f(x) is below this. The boundary is at 0, and the
        other class's margin at -1.""",
    "epsilon": """float
        Errors smaller than this, in the units of y, have zero loss.""",
    "kernel": f"""{{{KERNEL_NAMES}, "precomputed"}} or callable
        A callable takes two sets of rows and returns the matrix of their kernel values.""",
    "degree": f"""int
        The degree, for these kernels: {_format_kernels_with("degree")}.""",
    "gamma": f"""{{"scale", "auto"}} or float
        The scale, for these kernels: {_format_kernels_with("gamma")}.
        "auto" is 1 / n_features. "scale" is 1 / (n_features * X.var()) for scikit-learn's kernels,
        and for the others, the reciprocal of the rows' typical distance from their mean.""",
    "coef0": f"""float
        The constant term, for these kernels: {_format_kernels_with("coef0")}.""",
    "shrinking": """bool
        Whether to use the shrinking heuristic, which affects the speed but not the optimum.""",
    "probability": """bool
        Whether to calibrate probabilities by cross-validation. ``predict`` then returns the class
        with the largest probability times class weight.""",
    "tol": """float
        The stopping tolerance on the violation of the optimality (KKT) conditions.""",
    "cache_size": """float
        The size of the kernel cache in megabytes.""",
    "class_weight": """dict, "balanced" or None
        A factor on the cost of each class's errors. "balanced" gives every class the same total
        weight. The weights affect predicted labels; probabilities still follow the data.""",
    "verbose": """bool
        Whether to show a progress bar on standard error.""",
    "max_iter": """int
        The maximum number of solver iterations per problem, or -1 for no limit.""",
    "decision_function_shape": """{"ovr", "ovo"}
        With three classes or more: one score per class, or one value per pair of classes.""",
    "break_ties": """bool
        Whether tied votes go to the higher score, rather than to the first class.""",
    "random_state": """int, RandomState or None
        Seeds the folds of ``probability=True``. Nothing else is random.""",
    "warm_start": """bool
        Whether to start from the previous fit, for another C or after rows were appended.""",
    "device": """str
        Where to fit: "cpu"; "cuda" or "cuda:N" for a GPU; or "dask" for the current cluster, which
        a Dask array as X implies. The fitted model always predicts on the CPU.""",
    "n_jobs": """int or None
        The number of threads; None uses every available core. The result does not depend on it.""",
    "max_time": """float or None
        The time limit in seconds, after which the solver warns and keeps its current solution.""",
}

KERNEL_ATTRIBUTES = """
support_ : array of shape (n_SV,)
    The indices of the support vectors in the training data.
support_vectors_ : array or CSR matrix of shape (n_SV, n_features)
n_support_ : array
    The number of support vectors, per class for a classifier.
dual_coef_ : array or CSR matrix of shape (max(1, n_classes - 1), n_SV)
intercept_ : array with one item per decision function
kkt_gap_ : float
    The violation of the optimality conditions that was reached, computed in float64.
n_iter_ : int, or for a classifier an array with one item per pair of classes
fit_status_ : int
    0 if the gap is within ``tol``, and otherwise 1.
"""


LINEAR_PARAMETERS = {
    "penalty": """{"l2", "l1"}
        "l1" drives many weights to zero, and needs the squared hinge loss.""",
    "loss": """str
        "squared_hinge" or "hinge" for a classifier; "epsilon_insensitive" or
        "squared_epsilon_insensitive" for a regressor.""",
    "dual": """{"auto", True, False}
        Accepted as in scikit-learn. The solver is chosen from the data.""",
    "tol": """float
        The stopping tolerance on the relative duality gap.""",
    "multi_class": """{"ovr", "crammer_singer"}
        A model per class against the rest, or one joint model that ignores `loss` and
        `penalty`.""",
    "fit_intercept": """bool
        Whether the model has an intercept.""",
    "intercept_scaling": """float or None
        None leaves the intercept unpenalised. A number penalises it, as LIBLINEAR does, as the
        weight of a constant feature with that value.""",
    "max_iter": """int
        The maximum number of iterations per problem. One is a Newton step, or tens of epochs.""",
}

LINEAR_ATTRIBUTES = """
coef_ : array of shape (1 or n_classes, n_features), or (n_features,) for a regressor
intercept_ : array with one item per row of ``coef_``, or 0.0 without an intercept
dual_gap_ : float
    The relative duality gap: the objective is at most this fraction above its minimum.
n_iter_ : int
    The maximum number of iterations over all problems.
"""


def append_docstring_sections(cls: ClassT, attributes: str, **overrides: str) -> ClassT:
    """Append the parameters, in signature order, and `attributes` to the docstring of `cls`."""
    entries = []
    for name, parameter in inspect.signature(cls).parameters.items():
        type_text, _, text = (PARAMETERS | overrides)[name].partition("\n")
        text = textwrap.indent(textwrap.dedent(text), "    ")
        entries.append(f"{name} : {type_text}, default={parameter.default!r}\n{text}")
    sections = inspect.cleandoc(cls.__doc__ or ""), "Parameters\n----------\n" + "\n".join(entries)
    cls.__doc__ = "\n\n".join([*sections, "Attributes\n----------" + attributes])
    return cls


def document_kernel_estimator(cls: ClassT) -> ClassT:
    return append_docstring_sections(cls, KERNEL_ATTRIBUTES)


def document_linear_estimator(cls: ClassT) -> ClassT:
    return append_docstring_sections(cls, LINEAR_ATTRIBUTES, **LINEAR_PARAMETERS)
