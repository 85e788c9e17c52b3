"""An adaptive grid, which starts at a data-dependent center and expands while the score improves.

C and gamma change by factors of `STEP_FACTOR`. Each kernel setting has a path of C values. A path
is extended while its last score is its best and could still reach the best score overall. A
neighboring gamma is added if the best setting has no neighbor on that side.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.training.cross_validation import PathSetting

Requests: TypeAlias = list[tuple[PathSetting, list[float]]]
Scores: TypeAlias = Mapping[tuple[PathSetting, float], float]

STEP_FACTOR = 4.0
INITIAL_C_STEPS, INITIAL_GAMMA_STEPS = (-1, 0, 1, 2), (-1, 0, 1)
MAX_C_STEPS, MAX_GAMMA_STEPS = 7, 6
# A step counts as progress if it gains this fraction of the gap from the best to a perfect score.
MIN_RELATIVE_GAIN = 0.004
# A path is abandoned if this many repeats of its last gain would not reach the best score.
LOOKAHEAD_STEPS = 3


class GridAxes(NamedTuple):
    """Explicit values are all evaluated; an axis that is None is searched from its center."""

    kernels: Sequence[Kernel]  # each with its initial gamma
    Cs: Sequence[float] | None
    gammas: Mapping[Kernel, Sequence[float]] | None
    epsilons: Sequence[float | None]
    central_Cs: Mapping[Kernel, float]


def round_to_step(value: float) -> float:
    return STEP_FACTOR ** round(np.log(value) / np.log(STEP_FACTOR))


def make_initial_requests(axes: GridAxes) -> Requests:
    requests = []
    for kernel in axes.kernels:
        initial_gammas = [kernel.gamma * STEP_FACTOR**step for step in INITIAL_GAMMA_STEPS]
        gammas = initial_gammas if axes.gammas is None else axes.gammas[kernel]
        for gamma in [kernel.gamma] if kernel.definition.is_linear else gammas:
            Cs = axes.Cs or [
                axes.central_Cs[kernel] * STEP_FACTOR**step for step in INITIAL_C_STEPS
            ]
            settings = (
                PathSetting(kernel._replace(gamma=gamma), epsilon) for epsilon in axes.epsilons
            )
            requests += [(setting, sorted(set(Cs))) for setting in settings]
    return list(dict(requests).items())


def make_next_requests(axes: GridAxes, scores: Scores) -> Requests:
    """Return the next candidates to evaluate, or an empty list once the search is complete."""
    paths: dict[PathSetting, dict[float, float]] = {}
    for (setting, C), score in sorted(scores.items(), key=lambda item: item[0][1]):
        paths.setdefault(setting, {})[C] = score if np.isfinite(score) else -np.inf
    best_score = max(max(path.values()) for path in paths.values())
    min_gain = MIN_RELATIVE_GAIN * (1 - best_score if 0 < best_score <= 1 else abs(best_score))
    requests: Requests = []
    for kernel in axes.kernels:
        kernel_paths = {
            setting: path for setting, path in paths.items() if setting.kernel.kind == kernel.kind
        }
        if axes.Cs is None:
            for setting, path in kernel_paths.items():
                next_Cs = _extend_C_path(path, axes.central_Cs[kernel], best_score, min_gain)
                requests += [(setting, [C]) for C in next_Cs]
        if axes.gammas is None and not kernel.definition.is_linear:
            requests += _extend_gamma_axis(kernel_paths, kernel.gamma, axes.Cs, min_gain)
    return requests


def _extend_C_path(
    path: dict[float, float], center: float, best_score: float, min_gain: float
) -> list[float]:
    Cs, scores = list(path), list(path.values())
    if scores[0] == best_score > scores[1] + min_gain and Cs[0] > center / STEP_FACTOR**MAX_C_STEPS:
        return [Cs[0] / STEP_FACTOR]
    gain = scores[-1] - max(scores[:-1])
    # With a small C, the model may predict only the majority class, so the score is constant.
    is_flat = len(set(scores)) == 1 and Cs[-1] < center * STEP_FACTOR**4
    is_promising = gain > min_gain and scores[-1] + LOOKAHEAD_STEPS * gain >= best_score
    return (
        [Cs[-1] * STEP_FACTOR]
        if (is_promising or is_flat) and Cs[-1] < center * STEP_FACTOR**MAX_C_STEPS
        else []
    )


def _extend_gamma_axis(
    paths: dict[PathSetting, dict[float, float]],
    center: float,
    Cs: Sequence[float] | None,
    min_gain: float,
) -> Requests:
    max_scores = {setting: max(path.values()) for setting, path in paths.items()}
    best_setting = max(max_scores, key=max_scores.__getitem__)
    gamma = best_setting.kernel.gamma
    scores_by_gamma = {
        setting.kernel.gamma: max_score
        for setting, max_score in max_scores.items()
        if setting.epsilon == best_setting.epsilon
    }
    for factor in STEP_FACTOR, 1 / STEP_FACTOR:
        is_unexplored = gamma * factor not in scores_by_gamma and abs(
            np.log(gamma * factor / center)
        ) < (MAX_GAMMA_STEPS + 0.5) * np.log(STEP_FACTOR)
        if (
            is_unexplored
            and max_scores[best_setting] > scores_by_gamma.get(gamma / factor, -np.inf) + min_gain
        ):
            # Among the best settings, a smaller gamma corresponds to a larger C.
            best_C = max(paths[best_setting], key=paths[best_setting].__getitem__)
            nearby_Cs = [best_C * STEP_FACTOR ** (step + (factor < 1)) for step in (-2, -1, 0, 1)]
            neighbor = best_setting._replace(
                kernel=best_setting.kernel._replace(gamma=gamma * factor)
            )
            return [(neighbor, sorted(set(Cs or nearby_Cs)))]
    return []
