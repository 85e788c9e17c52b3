"""One-vs-one classification: a problem per class pair, and their assembly into one model."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from widemargin.engine.models.expansion import Coefficients
from widemargin.engine.problems.dual import Dual
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.threads import Executor
from widemargin.engine.solvers.certification import MAX_TINY_PROBLEM_SIZE
from widemargin.engine.solvers.interface import ClassPair
from widemargin.engine.training.calibration import Calibration, calibrate_pair
from widemargin.engine.training.context import BinaryModel, FitContext, KernelFit
from widemargin.engine.training.errors import NoSolutionError
from widemargin.engine.training.formulations import Examples, Formulation
from widemargin.engine.training.pair_batches import solve_pair_batches


class Pair(NamedTuple):
    classes: tuple[int, int]
    rows: Array
    signs: Array  # +1 for the first class
    weights: Array
    progress: float  # the fraction of the pairs that have started, including this one


class LabeledRows(NamedTuple):
    """A classifier's training rows."""

    classes: Array
    labels: Array  # each row's class index
    weights: Array  # each row's sample weight times its class weight
    calibration: Calibration | None


def fit_pairs(
    context: FitContext,
    formulation: Formulation,
    labeled_rows: LabeledRows,
    previous_models: Sequence[BinaryModel],
) -> KernelFit:
    n_classes, batch_models = len(labeled_rows.classes), {}
    class_rows = group_rows_by_class(labeled_rows.labels, n_classes, labeled_rows.weights)
    is_small = sum(map(len, class_rows)) <= MAX_TINY_PROBLEM_SIZE
    settings = context.settings._replace(
        refines_tiny_problems=is_small, is_only_problem=n_classes == 2
    )
    gram = context.gram.select_backend(sum(sorted(map(len, class_rows))[-2:]))
    context = context._replace(gram=gram, settings=settings)
    if n_classes > 2 and formulation.is_single_bounded_dual and not previous_models:
        batch_models = solve_pair_batches(
            context, formulation, class_rows, labeled_rows.weights, labeled_rows.calibration
        )
    n_present = sum(1 for rows in class_rows if len(rows))
    n_pairs = n_present * (n_present - 1) // 2 - len(batch_models)
    context.settings.monitor.add_tasks(n_pairs)

    def build_problem(classes: ClassPair) -> Dual:
        first, second = classes
        return formulation.build_dual(
            build_pair_examples(class_rows[first], class_rows[second], labeled_rows.weights)
        )

    solver = context.create_solver()
    allocation = solver.allocate_pair_resources(class_rows, build_problem, n_pairs)
    warm_starts = dict(
        zip(itertools.combinations(range(n_classes), 2), previous_models, strict=False)
    )

    def train_pair(pair: Pair) -> BinaryModel:
        pair_context = context._replace(resources=allocation.get_resources(pair.classes))
        examples = Examples(pair.rows, pair.signs, pair.weights, warm_starts.get(pair.classes))
        try:
            result = formulation.solve(pair_context, examples)
        except NoSolutionError as error:
            first, second = labeled_rows.classes[list(pair.classes)].tolist()
            raise dataclasses.replace(error, classes=(first, second)) from None
        if labeled_rows.calibration is None:
            return result.to_binary_model(pair.rows)
        return calibrate_pair(
            pair_context, examples, result, labeled_rows.calibration, pair.progress
        )

    binary_models = train_pairs(
        class_rows,
        labeled_rows.weights,
        train_pair,
        context.resources.executor,
        allocation.thread_count,
        batch_models,
    )
    return assemble_pair_models(binary_models, labeled_rows.labels, n_classes)


def group_rows_by_class(labels: Array, n_classes: int, weights: Array) -> list[Array]:
    """Return the indices of each class's rows of nonzero weight."""
    weighted_rows = weights.nonzero()[0]
    sorted_rows = weighted_rows[_argsort_by_class(labels[weighted_rows])]
    sizes = np.bincount(labels[weighted_rows], minlength=n_classes).tolist()
    ends = itertools.accumulate(sizes)
    return [sorted_rows[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def _argsort_by_class(labels: Array) -> Array:
    return labels.astype(np.int16).argsort(kind="stable")  # a radix sort


def train_pairs(
    class_rows: list[Array],
    weights: Array,
    train_pair: Callable[[Pair], BinaryModel],
    executor: Executor,
    thread_count: int,
    solved_models: Mapping[tuple[int, int], BinaryModel],
) -> list[BinaryModel]:
    """Return one model per pair, in pair order. An empty class loses to every nonempty class."""
    sizes = list(map(len, class_rows))
    pairs = list(itertools.combinations(range(len(class_rows)), 2))

    def run_task(task_index: int) -> BinaryModel:
        first, second = largest_first[task_index]
        if not (sizes[first] and sizes[second]):
            return BinaryModel(
                class_rows[first][:0],
                np.empty(0),
                float(np.sign(sizes[first]) - np.sign(sizes[second])),
            )
        examples = build_pair_examples(class_rows[first], class_rows[second], weights)
        return train_pair(
            Pair((first, second), *examples[:3], (task_index + 1) / len(largest_first))
        )

    pending_pairs = (pair for pair in pairs if pair not in solved_models)
    largest_first = sorted(pending_pairs, key=lambda pair: -sizes[pair[0]] - sizes[pair[1]])
    trained = executor.map(run_task, range(len(largest_first)), thread_count)
    binary_models = dict(zip(largest_first, trained, strict=True))
    return [solved_models.get(pair) or binary_models[pair] for pair in pairs]


def build_pair_examples(first_rows: Array, second_rows: Array, weights: Array) -> Examples:
    rows = np.concatenate((first_rows, second_rows))
    signs = np.ones(len(rows))
    signs[len(first_rows) :] = -1
    return Examples(rows, signs, weights[rows])


def assemble_pair_models(
    binary_models: Sequence[BinaryModel], labels: Array, n_classes: int
) -> KernelFit:
    """Combine one model per pair, in pair order, into scikit-learn's layout."""
    if n_classes == 2:  # in scikit-learn, a positive binary value means the second class
        (model,) = binary_models
        order = _argsort_by_class(support_labels := labels[model.rows])
        support_counts = np.bincount(support_labels, minlength=2).astype(np.int32)
        coefficients = Coefficients(
            -model.dual_coefficients[None, order], np.array([-model.intercept]), support_counts
        )
        return KernelFit(model.rows[order], coefficients, binary_models)
    rows = np.concatenate([model.rows for model in binary_models])
    is_support = np.zeros(len(labels), bool)
    is_support[rows] = True
    support = is_support.nonzero()[0]
    support = support[_argsort_by_class(labels[support])]
    support_indices = np.empty(len(labels), np.intp)
    support_indices[support] = np.arange(len(support))
    dual_coefficients = np.zeros((n_classes - 1, len(support)))
    pairs = np.array(list(itertools.combinations(range(n_classes), 2)), np.int16)
    first, second = pairs.repeat([len(model.rows) for model in binary_models], axis=0).T
    pair_coefficients = np.concatenate([model.dual_coefficients for model in binary_models])
    dual_coefficients[np.where(labels[rows] == first, second - 1, first), support_indices[rows]] = (
        pair_coefficients
    )
    intercepts = np.array([model.intercept for model in binary_models])
    support_counts = np.bincount(labels[support], minlength=n_classes).astype(np.int32)
    return KernelFit(
        support, Coefficients(dual_coefficients, intercepts, support_counts), binary_models
    )
