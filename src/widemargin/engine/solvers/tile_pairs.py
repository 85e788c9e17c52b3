"""Solves many small class pairs, each a single float64 tile, in one compiled call.

Every array has a leading axis of pairs. Classes are padded to a common size with variables whose
bounds are both zero. One tile is reused for all the pairs.
"""

from typing import NamedTuple

import numpy as np

from widemargin.engine.kernels.panels import count_panel_lanes
from widemargin.engine.kernels.tile import Tile, add_tile_product, set_pair_ranges, set_tile_rows
from widemargin.engine.problems.dual import Dual
from widemargin.engine.runtime import simd
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.jit import jit
from widemargin.engine.solvers.interface import Folds
from widemargin.engine.solvers.tile_folds import FoldScratch, solve_tile_folds


class PairTiles(NamedTuple):
    tile: Tile
    starts: Array  # (pairs, 2): the offsets of each pair's classes in the tile's blocks, if any
    diagonal: Array  # of the whole kernel matrix, for a tile without blocks


def refit_pairs(
    tiles: PairTiles, problems: Dual, factors: Array, folds: Folds, tol: float, max_steps: int
) -> None:
    """As `refit_folds`, for each pair. The folds of a pair must have equal multipliers, and their
    `sums` must be zero on entry."""
    scratch = FoldScratch.from_tile(tiles.tile, problems.n_groups)
    panel_indices = np.empty(count_panel_lanes(tiles.tile.values.dtype), np.intp)
    _refit_pairs(tiles, problems, factors, folds, tol, max_steps, scratch, panel_indices)


@jit
def _refit_pairs(
    tiles: PairTiles,
    problems: Dual,
    factors: Array,
    folds: Folds,
    tol: float,
    max_steps: int,
    scratch: FoldScratch,
    panel_indices: Array,
) -> None:
    simd.disable_loop_optimizations()
    rows, linear, lower, upper, start, groups, n_groups = problems
    (multipliers, sums, rho, gaps, steps), tile = folds, tiles.tile
    for pair in range(len(rows)):
        if len(tile.blocks.ranges):
            set_pair_ranges(tile, tiles.starts[pair, 0], tiles.starts[pair, 1])
        else:
            set_tile_rows(tile, rows[pair], tiles.diagonal, panel_indices)
        add_tile_product(tile, multipliers[pair, 0], sums[pair, 0])
        for fold in range(1, factors.shape[1]):
            for i in range(rows.shape[1]):
                sums[pair, fold, i] = sums[pair, 0, i]
        problem = Dual(
            rows[pair], linear[pair], lower[pair], upper[pair], start[pair], groups[pair], n_groups
        )
        pair_folds = Folds(multipliers[pair], sums[pair], rho[pair], gaps[pair], steps[pair])
        solve_tile_folds(tile, problem, factors[pair], pair_folds, tol, max_steps, scratch)
