"""Crammer and Singer's multiclass hinge loss: cost * max over classes m of
[m is wrong] + score_m - score_label.

A row's multipliers are cost * (indicator of its label - p), for p in the probability simplex.
"""

import numpy as np

from widemargin.engine.linear.problems.losses import Loss, LossEvaluation, Smoothing
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit, jit_internal


class CrammerSingerLoss(Loss):
    is_smooth, has_margin, scale = False, True, 1.0

    def __init__(self, labels: Array, n_classes: int, costs: Array) -> None:
        self.labels, self.n_outputs, self.costs = labels, n_classes, costs
        self._label_entries = labels, np.arange(len(labels))

    def compute_value(self, scores: Array) -> float:
        excess = scores + (1 - scores[self._label_entries])
        excess[self._label_entries] = 0
        return float(self.costs @ excess.max(axis=0))

    def compute_dual_value(self, multipliers: Array) -> float:
        return float(multipliers[self._label_entries].sum())

    def clip_multipliers(self, multipliers: Array) -> Array:
        clipped = self._build_multipliers(np.maximum(-multipliers, 0))
        excess = clipped[self._label_entries] > self.costs
        clipped[:, excess] *= self.costs[excess] / clipped[self._label_entries][excess]
        return clipped

    def balance_multipliers(self, multipliers: Array) -> Array:
        """Treat a row's multipliers as flows from its label to the other classes, and scale them
        down until each class's inflow equals its outflow."""
        outflows, n_classes = np.maximum(-multipliers, 0), self.n_outputs
        flows = np.array(
            [np.bincount(self.labels, class_outflows, n_classes) for class_outflows in outflows]
        )
        circulation = np.zeros((n_classes, n_classes))
        (path, path_positions) = np.full((2, n_classes), -1)
        _extract_cycles(flows.copy(), circulation, path, path_positions, np.zeros(n_classes, int))
        return self._build_multipliers(
            outflows * (circulation / np.maximum(flows, 1e-300))[:, self.labels]
        )

    def evaluate_smoothed(self, scores: Array, smoothing: Smoothing) -> LossEvaluation:
        multipliers, curvatures = self._compute_maximizers(scores, smoothing)
        smoothed_value = self.compute_dual_value(multipliers) - float(np.vdot(multipliers, scores))
        displacement = multipliers - smoothing.proximal_center
        proximal_term = float(np.vdot(displacement, displacement)) / (2 * smoothing.sigma)
        return LossEvaluation(
            multipliers, curvatures, self.compute_value(scores), smoothed_value, proximal_term
        )

    def compute_line_derivatives(
        self, scores: Array, score_change: Array, step: float, smoothing: Smoothing
    ) -> tuple[float, float]:
        multipliers, curvatures = self._compute_maximizers(scores + step * score_change, smoothing)
        product = self.apply_hessian(curvatures, score_change)
        return -float(np.vdot(multipliers, score_change)), float(np.vdot(product, score_change))

    def apply_hessian(self, curvatures: Array, score_change: Array) -> Array:
        """Among a row's tied classes, only the deviations from their mean have curvature."""
        means = (curvatures * score_change).sum(axis=0) / np.maximum(curvatures.sum(axis=0), 1e-300)
        return curvatures * (score_change - means)

    def decompose_hessian(self, curvatures: Array) -> tuple[Array, Array, Array]:
        """Each tied class is contrasted with the weighted mean of the preceding tied classes."""
        totals = curvatures.cumsum(axis=0)
        classes, rows = ((curvatures[1:] > 0) & (totals[:-1] > 0)).nonzero()
        previous_totals, classes = totals[classes, rows], classes + 1
        vectors = (
            -curvatures[:, rows] / previous_totals * (np.arange(self.n_outputs)[:, None] < classes)
        )
        vectors[classes, np.arange(len(rows))] = 1
        return rows, vectors, curvatures[classes, rows] * previous_totals / totals[classes, rows]

    def compute_hessian_rank(self, curvatures: Array) -> int:
        return int(np.count_nonzero(curvatures != 0) - np.count_nonzero(curvatures.any(axis=0)))

    def _compute_maximizers(self, scores: Array, smoothing: Smoothing) -> tuple[Array, Array]:
        multipliers, curvatures = np.empty_like(scores), np.empty_like(scores)
        scratch = np.empty(self.n_outputs)
        _project_rows(self.labels, self.costs, scores, *smoothing, multipliers, curvatures, scratch)
        return multipliers, curvatures

    def _build_multipliers(self, outflows: Array) -> Array:
        """Return the multipliers of rows with these `outflows` to the wrong classes."""
        multipliers = -outflows
        multipliers[self._label_entries] = 0
        multipliers[self._label_entries] = -multipliers.sum(axis=0)
        return multipliers


@jit_internal
def project_multipliers(values: Array, label: int, cost: float) -> int:
    """Project `values` onto a row's feasible multipliers, in place, and return the free count.

    Feasible multipliers sum to zero and are at most 0, or at most `cost` for `label`. Michelot's
    method finds the threshold to subtract: average the free values, drop those that then reach
    their bound, and repeat.
    """
    # Handled separately, because a large cost would absorb it.
    label_value, values[label] = values[label], np.inf
    threshold, previous_count = np.inf, 0
    while True:
        total, free_count = (label_value, 1) if label_value - threshold < cost else (cost, 0)
        for value in values:
            total = total + (value if value < threshold else 0.0)
            free_count = free_count + (value < threshold)
        if free_count == 0 or 0 < previous_count <= free_count:
            break
        threshold, previous_count = total / free_count, free_count
    total = 0.0
    for class_index in range(len(values)):
        values[class_index] = (
            values[class_index] - threshold if values[class_index] < threshold else 0.0
        )
        total += values[class_index]
    values[label] = -total
    return free_count


@jit
def _project_rows(
    labels: Array,
    costs: Array,
    scores: Array,
    proximal_center: Array,
    sigma: float,
    multipliers: Array,
    curvatures: Array,
    values: Array,
) -> None:
    for row in range(len(labels)):
        label, curvature = labels[row], sigma if costs[row] else 0.0
        for class_index in range(len(values)):
            values[class_index] = proximal_center[class_index, row] + curvature * (
                (class_index == label) - scores[class_index, row]
            )
        n_free = project_multipliers(values, label, costs[row])
        wrong_class_count = 0
        for class_index in range(len(values)):
            multipliers[class_index, row] = values[class_index]
            curvatures[class_index, row] = (
                curvature if n_free > 1 and values[class_index] < 0 else 0.0
            )
            wrong_class_count += values[class_index] < 0
        if n_free > 1 and n_free > wrong_class_count:
            curvatures[label, row] = curvature


@jit
def _extract_cycles(
    flows: Array, circulation: Array, path: Array, path_positions: Array, next_edges: Array
) -> None:
    """Move every cycle of `flows` to `circulation`, by depth-first search. The remainder is
    acyclic: it only carries each class's surplus to classes with a deficit.

    `path_positions` holds each class's index in `path`, or -1, and `next_edges` its next edge to
    try.
    """
    n_classes = len(flows)
    for start in range(n_classes):
        depth, path[0], path_positions[start] = 0, start, 0
        while depth >= 0:
            node = path[depth]
            successor = next_edges[node]
            if successor == n_classes:
                depth, path_positions[node] = depth - 1, -1
            elif flows[node, successor] <= 0 or next_edges[successor] == n_classes:
                next_edges[node] += 1
            elif path_positions[successor] < 0:
                depth += 1
                path[depth], path_positions[successor] = successor, depth
            else:
                amount = np.inf
                for cycle_node in path[path_positions[successor] : depth + 1]:
                    amount = min(amount, flows[cycle_node, next_edges[cycle_node]])
                depth, last = path_positions[successor], depth
                for cycle_node in path[depth : last + 1]:
                    flows[cycle_node, next_edges[cycle_node]] -= amount
                    circulation[cycle_node, next_edges[cycle_node]] += amount
                    path_positions[cycle_node] = -1
                path_positions[successor] = depth
