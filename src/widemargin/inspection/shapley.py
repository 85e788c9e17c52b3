"""Shapley values of f(x) = sum of weights[s] K(vectors[s], x), for a row against a baseline row.

A player is a group of features. The value of a coalition is f at the point that takes the row's
values for the coalition's features, and the baseline's values for the other features.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.compiled_formulas import add_distance
from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array, allocate_aligned
from widemargin.engine.runtime.jit import jit

LOG2_E = 1 / np.log(2)
LANES = simd.NARROW_BYTES // 8
# Exact enumeration and permutation sampling both cost at most about 4,000 predictions per row, for
# up to about 100 columns.
MAX_ENUMERATED_PLAYERS, SAMPLED_PERMUTATIONS = 12, 32
_ABSENT, _CHANGE, _TOTAL = range(3)  # the SIMD vectors that each player has in the workspace


class QuadratureRules(NamedTuple):
    """Gauss-Legendre rules on [0, 1], concatenated in order of increasing node count."""

    offsets: Array  # rule k occupies offsets[k]:offsets[k + 1] of `nodes` and `weights`
    nodes: Array
    weights: Array
    limits: Array  # the largest sum of |change| for which each rule is exact to rounding error


@functools.cache
def _build_quadrature_rules(n_rules: int) -> QuadratureRules:
    """By the Bernstein ellipse bound, n nodes have an error of about (e sum|change| / 2n)^2n."""
    sizes = np.array([2 ** (k // 2) * (2 + k % 2) for k in range(n_rules)])
    nodes, weights = np.hstack([np.polynomial.legendre.leggauss(size) for size in sizes])
    limits = 2 * sizes / math.e * np.exp(-20 / sizes)
    return QuadratureRules(np.cumsum([0, *sizes]), (nodes + 1) / 2, weights / 2, limits)


def compute_product_values(
    kernel: Kernel,
    transposed_vectors: Array,
    weights: Array,
    distances: Array,
    row: Array,
    baseline: Array,
    players: Array,
) -> Array:
    """Return each player's exact Shapley value, for a kernel that is a product over the features.

    `transposed_vectors` has the shape (features, vectors), with the vector count a multiple of
    `LANES`. `players` gives each feature's player index. `distances` are those from `baseline` to
    the vectors, in the kernel's metric.

    A player's factor is `absent` outside the coalition, and `absent + change` inside it. Its
    Shapley value is therefore its change times the integral, over t in [0, 1], of the product of
    absent + t change over the other players. That product is a polynomial in t, which
    Gauss-Legendre quadrature integrates exactly.
    """
    n_players = int(players.max()) + 1
    values = np.zeros(n_players)
    rules = _build_quadrature_rules(2 * (n_players // 8).bit_length() + 3)
    workspace = allocate_aligned((3 * n_players, LANES), float)
    player_slots, slot_players = np.empty((2, n_players), np.intp)
    metric, gamma = kernel.get_metric_index() or None, kernel.gamma * LOG2_E
    _add_product_values(
        metric,
        gamma,
        transposed_vectors,
        weights,
        distances,
        row,
        baseline,
        players,
        rules,
        workspace,
        player_slots,
        slot_players,
        values,
    )
    return values


@jit
def _add_product_values(
    metric: int | None,
    gamma: float,
    transposed_vectors: Array,
    weights: Array,
    distances: Array,
    row: Array,
    baseline: Array,
    players: Array,
    rules: QuadratureRules,
    workspace: Array,
    player_slots: Array,
    slot_players: Array,
    values: Array,
) -> None:
    simd.disable_loop_optimizations()
    n_slots, stride, zero, one = 0, 3 * LANES, simd.fill(workspace, 0.0), simd.fill(workspace, 1.0)
    for player in range(len(player_slots)):
        player_slots[player] = -1
    for j in range(len(row)):  # Only a player that differs from the baseline gets a slot.
        if row[j] != baseline[j] and player_slots[players[j]] < 0:
            player_slots[players[j]], slot_players[n_slots] = n_slots, players[j]
            simd.store(workspace, n_slots * stride + _TOTAL * LANES, zero)
            n_slots += 1
    for start in range(0, len(weights), LANES):
        for offset in range(0, n_slots * stride, stride):
            simd.store(workspace, offset + _CHANGE * LANES, zero)
        for j in range(len(row)):  # Accumulate the log ratio of each player's two factors.
            if row[j] != baseline[j]:
                offset = player_slots[players[j]] * stride + _CHANGE * LANES
                elements = simd.load(transposed_vectors, j * len(weights) + start)
                absent = add_distance(metric, baseline[j], elements, zero)
                simd.accumulate_float64(
                    workspace,
                    offset,
                    gamma * (absent - add_distance(metric, row[j], elements, zero)),
                )
        exponent, change_sum = simd.load(distances, start) * -gamma, zero
        # Scale each player's larger factor to 1, so that the product cannot overflow.
        for offset in range(0, n_slots * stride, stride):
            log_ratio = simd.load(workspace, offset + _CHANGE * LANES)
            smaller = simd.exp2(simd.minimum(log_ratio, 0.0 - log_ratio))
            exponent, change_sum = (
                exponent + simd.maximum(log_ratio, 0.0),
                change_sum + (1.0 - smaller),
            )
            change = simd.where_greater(log_ratio, 0.0, 1.0 - smaller, smaller - 1.0)
            simd.store(
                workspace,
                offset + _ABSENT * LANES,
                simd.where_greater(log_ratio, 0.0, smaller, one),
            )
            simd.store(workspace, offset + _CHANGE * LANES, change)
        scale, rule = simd.load(weights, start) * simd.exp2(simd.minimum(exponent, 0.0)), 0
        while simd.reduce_max(change_sum) > rules.limits[rule]:
            if 2 * (rules.offsets[rule + 1] - rules.offsets[rule]) >= n_slots:
                break
            rule += 1
        for node in range(rules.offsets[rule], rules.offsets[rule + 1]):
            t, product = rules.nodes[node], scale * rules.weights[node]
            for offset in range(0, n_slots * stride, stride):
                change = simd.load(workspace, offset + _CHANGE * LANES)
                product *= simd.multiply_add(
                    t, change, simd.load(workspace, offset + _ABSENT * LANES)
                )
            for offset in range(0, n_slots * stride, stride):
                change = simd.load(workspace, offset + _CHANGE * LANES)
                factor = simd.multiply_add(
                    t, change, simd.load(workspace, offset + _ABSENT * LANES)
                )
                simd.accumulate_float64(
                    workspace, offset + _TOTAL * LANES, change * product / factor
                )
    for slot in range(n_slots):
        values[slot_players[slot]] += simd.reduce_sum(
            simd.load(workspace, slot * stride + _TOTAL * LANES)
        )


def compute_generic_values(
    evaluate_coalitions: Callable[[Array], Array], n_players: int
) -> tuple[Array, bool]:
    """Return each player's Shapley value for any value function, and whether the values are exact.

    `evaluate_coalitions` takes a boolean array of shape (coalitions, players). Above
    `MAX_ENUMERATED_PLAYERS`, the values are estimated from antithetic pairs of permutations.
    """
    if n_players <= MAX_ENUMERATED_PLAYERS:
        bitmasks, bits = np.arange(2**n_players), 1 << np.arange(n_players)
        coalitions = (bitmasks[:, None] & bits) > 0
        scores, sizes = evaluate_coalitions(coalitions), coalitions.sum(axis=1)
        weights = [1 / n_players / math.comb(n_players - 1, size) for size in range(n_players)]
        marginal_gains = scores[bitmasks[:, None] | bits] - scores[:, None]
        return np.array([*weights, 0.0])[sizes] @ marginal_gains, True
    rng, values = np.random.default_rng(0), np.zeros(n_players)
    for _ in range(SAMPLED_PERMUTATIONS // 2):
        permutation = rng.permutation(n_players)
        for ranks in permutation, n_players - 1 - permutation:
            values += np.diff(evaluate_coalitions(ranks < np.arange(n_players + 1)[:, None]))[ranks]
    return values / SAMPLED_PERMUTATIONS, False
