"""Fits the model of a scene, and builds the JSON response: lines, regions and statistics."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import contourpy
import numpy as np

from widemargin.engine.runtime.arrays import Array
from widemargin.engine.training.errors import NoMarginError, NoSolutionError, NotSeparableError
from widemargin.engine.training.slack_budget import round_significant
from widemargin.estimators.base import suppress_fit_warnings
from widemargin.estimators.classifiers import SVC
from widemargin.estimators.view import KernelView
from widemargin.explorer.python_code import generate_code
from widemargin.explorer.scene import Scene
from widemargin.inspection.geometry import compute_margins
from widemargin.inspection.model_adapter import ModelAdapter

FIT_TIMEOUT_SECONDS, GRID_RESOLUTION, CURVE_RESOLUTION = 1.0, 110, 300
# A slack segment follows the gradient to the margin, in steps of at most this fraction of the
# plot's width.
SLACK_NEWTON_STEPS, MAX_SLACK_STEP_FRACTION = 4, 0.12

NOT_SEPARABLE_MESSAGE = (
    "No hard margin exists: with this kernel, no boundary separates the classes. The crossed "
    "points are misclassified. Move or delete them, try another kernel, or allow violations with a "
    "budget, C or nu."
)
NU_TOO_SMALL_MESSAGE = (
    "At most a fraction nu of the points may violate the margin, and nu={requested:g} leaves no "
    "margin{pair}. The model shown uses nu={fitted:.3g}{scope}. Raise nu, or try another kernel."
)
HALF_SPACE_MESSAGE = (
    "With this kernel, the boundary only separates the points from the origin, and cannot surround "
    "them. Try rbf."
)
# An infeasible budget is replaced by the total slack at the first of these C values that gives a
# feasible one.
FALLBACK_C_VALUES = 1.0, 100.0


def solve_scene(scene: Scene) -> dict[str, Any]:
    """Return the response for `scene`.

    If the fit fails, "message" gives the cause. "sliders" holds any slider values that were
    adjusted to make the problem feasible.
    """
    with suppress_fit_warnings():
        response = _build_response(scene)
        if scene.may_adjust and ("statistics" not in response or "raised_nu" in response):
            for sliders in _suggest_sliders(scene, response.get("raised_nu")):
                adjusted_scene = dataclasses.replace(scene, parameters=scene.parameters | sliders)
                if "statistics" in (adjusted_response := _build_response(adjusted_scene)):
                    return adjusted_response | {"sliders": sliders}
    return response


def _suggest_sliders(scene: Scene, raised_nu: float | None) -> Iterator[dict[str, float]]:
    """Yield values of nu or budget that are feasible for every class pair.

    The total slack of a soft-margin fit is a feasible budget.
    """
    if scene.task != "classification" or len(np.unique(scene.labels)) < 2:
        return
    if raised_nu is not None:
        yield {"nu": math.ceil(100 * raised_nu) / 100}
    elif "budget" in scene.parameters:
        for C in FALLBACK_C_VALUES:
            margins = compute_margins(
                ModelAdapter(_fit_soft_margin(scene, C)), *scene.get_training_data()
            )
            yield {
                "budget": round_significant(
                    max(margin.slacks.sum() for margin in margins), 2, math.ceil
                )
            }


def _fit_soft_margin(scene: Scene, C: float) -> SVC:
    kernel_parameters = {
        name: value for name, value in scene.parameters.items() if name != "budget"
    }
    model = SVC(C=C, max_time=FIT_TIMEOUT_SECONDS / 4, **kernel_parameters)
    return model.fit(*scene.get_training_data())


def _build_response(scene: Scene) -> dict[str, Any]:
    X, y = scene.get_training_data()
    response: dict[str, Any] = {"code": generate_code(scene)}
    if scene.task == "classification" and len(np.unique(scene.labels)) < 2:
        return response | {"message": "Add points of at least two classes."}
    if len(X) < 2:
        return response | {"message": "Add at least two points."}
    try:
        model = scene.create_estimator(max_time=FIT_TIMEOUT_SECONDS).fit(X, y)
    except ValueError as error:
        return response | _describe_fit_error(scene, error)
    if hasattr(model, "nu_") and np.max(model.nu_) > model.nu:
        response |= _describe_raised_nu(scene, model)
    if model.fit_status_:
        response["message"] = (
            f"This is not yet the optimum: the solver stopped at a gap of {model.kkt_gap_:.2g}, "
            f"within its limit of {FIT_TIMEOUT_SECONDS:g} s. "
            "Allow more violations, or lower the degree."
        )
    if scene.task == "outliers":
        response["flagged"] = (model.predict(X) < 0).nonzero()[0].tolist()
    adapter = ModelAdapter(model)
    compute_shapes = _compute_tube_shapes if adapter.is_regressor else _compute_region_shapes
    response |= compute_shapes(scene, adapter) | _compute_statistics(scene, adapter)
    return response | {"support": model.support_.tolist()}


def _describe_raised_nu(scene: Scene, model: Any) -> dict[str, Any]:
    fitted_nu, pair, scope = float(np.max(model.nu_)), "", ""
    if np.size(model.nu_) > 1:
        class_pairs = list(itertools.combinations(model.classes_, 2))
        first_class, second_class = class_pairs[model.nu_.argmax()]
        pair = f" between {scene.class_names[first_class]} and {scene.class_names[second_class]}"
        scope = " for that pair"
    message = NU_TOO_SMALL_MESSAGE.format(
        requested=model.nu, fitted=fitted_nu, pair=pair, scope=scope
    )
    if scene.task == "outliers":
        message = f"nu was raised to {fitted_nu:.3g} to leave a margin. {HALF_SPACE_MESSAGE}"
    return {"message": message, "raised_nu": fitted_nu}


def _describe_fit_error(scene: Scene, error: ValueError) -> dict[str, Any]:
    if isinstance(error, NotSeparableError):
        predictions = _fit_soft_margin(scene, 3.0).predict(scene.points)
        misclassified = np.flatnonzero(predictions != scene.labels)
        return {"message": NOT_SEPARABLE_MESSAGE, "flagged": misclassified.tolist()}
    if isinstance(error, NoMarginError) and scene.task == "outliers":
        return {"message": HALF_SPACE_MESSAGE}
    if isinstance(error, NoSolutionError) and error.classes is not None:
        subject = " and ".join(scene.class_names[label] for label in error.classes)
        return {"message": error.format_message(subject)}
    return {"message": str(error)}


def _compute_statistics(scene: Scene, adapter: ModelAdapter) -> dict[str, Any]:
    margins = compute_margins(adapter, *scene.get_training_data())
    role_codes = np.zeros(len(scene.points), int)
    for margin in margins:  # each point gets its most violating role in any pair
        codes_by_role = {role: code for code, role in enumerate(margin.role_names)}
        role_codes[margin.rows] = np.maximum(
            role_codes[margin.rows], [codes_by_role[role] for role in margin.roles.tolist()]
        )
    role_names, model = margins[0].role_names, adapter.estimator
    narrowest = min(margins, key=lambda margin: margin.width)
    pair = " vs ".join(scene.class_names[label] for label in narrowest.classes)
    title = "narrowest margin" if margins[1:] else "margin width" if pair else "tube width"
    statistics = {title: f"{narrowest.width:.4g}"} if scene.task != "outliers" else {}
    statistics |= {"between": pair} if margins[1:] else {}
    statistics["support vectors"] = f"{len(model.support_)} of {len(role_codes)}"
    statistics |= {
        name: str(np.sum(role_codes == code)) for code, name in enumerate(role_names) if code
    }
    statistics["total slack"] = f"{sum(margin.slacks.sum() for margin in margins):.3f}"
    if scene.estimator_name in ("MaxMarginClassifier", "NuSVC") and not margins[1:]:
        statistics["equivalent C"] = f"{KernelView(model).costs[0]:.4g}".replace("inf", "∞")
    statistics["primal objective"] = f"{sum(margin.primal_objective for margin in margins):.5g}"
    statistics["dual objective"] = f"{sum(margin.dual_objective for margin in margins):.5g}"
    entries = [[name, text] for name, text in statistics.items() if text != "nan"]
    return {"statistics": entries, "roles": [role_names[code] for code in role_codes]}


def _compute_region_shapes(scene: Scene, adapter: ModelAdapter) -> dict[str, Any]:
    x_ticks, y_ticks = (
        np.linspace(lower, upper, GRID_RESOLUTION) for lower, upper in scene.bounds.reshape(2, 2)
    )
    grid = np.stack(np.meshgrid(x_ticks, y_ticks), axis=-1).reshape(-1, 2)
    class_scores = adapter.compute_min_pair_scores(adapter.view.compute_decision_values(grid))
    class_scores = class_scores.reshape(-1, GRID_RESOLUTION, GRID_RESOLUTION)
    shapes: dict[str, Any] = {"regions": [], "boundary": [], "margins": []}
    for label, scores in zip(adapter.classes.tolist() or [0], class_scores, strict=True):
        contours = contourpy.contour_generator(x_ticks, y_ticks, scores, fill_type="OuterOffset")
        polygons = zip(*contours.filled(0, np.inf), strict=True)
        rings = [ring for points, offsets in polygons for ring in np.split(points, offsets[1:-1])]
        shapes["regions"].append([label, _serialize_lines(scene, rings)])
        shapes["boundary"] += _serialize_lines(scene, contours.lines(0))
        if adapter.is_classifier:
            shapes["margins"] += _serialize_lines(scene, contours.lines(1))
    return shapes | {"slacks": _serialize_lines(scene, _compute_slack_segments(scene, adapter))}


def _compute_slack_segments(scene: Scene, adapter: ModelAdapter) -> Array:
    """Project each margin violator on its margin by Newton's method, and return the segments."""
    margin_value = 1.0 * adapter.is_classifier
    max_step = np.ptp(scene.bounds[:2]) * MAX_SLACK_STEP_FRACTION
    class_indices = np.searchsorted(adapter.classes, scene.labels)

    def compute_violation(points: Array, labels: Array) -> Array:
        values = adapter.view.compute_decision_values(adapter.clip_to_kernel_domain(points))
        return (
            margin_value - adapter.compute_min_pair_scores(values)[labels, np.arange(len(points))]
        )

    is_violator = compute_violation(scene.points, class_indices) > 2e-3
    starts, class_indices = scene.points[is_violator], class_indices[is_violator]
    ends, offsets = starts.copy(), np.array([[0, 0], [1e-5, 0], [0, 1e-5]])
    for _ in range(SLACK_NEWTON_STEPS * bool(len(starts))):
        probes = (ends + offsets[:, None]).reshape(-1, 2)
        probe_violations = compute_violation(probes, np.tile(class_indices, 3))
        violations, *offset_violations = probe_violations.reshape(3, -1)
        gradients = (np.array(offset_violations) - violations).T / 1e-5
        norms = np.maximum(np.hypot(*gradients.T), 1e-30)
        ends -= gradients * (np.clip(violations / norms, -max_step, max_step) / norms)[:, None]
    is_converged = (
        abs(compute_violation(ends, class_indices)) < 0.02 if len(starts) else is_violator[:0]
    )
    return np.stack([starts, ends], axis=1)[is_converged]


def _compute_tube_shapes(scene: Scene, adapter: ModelAdapter) -> dict[str, Any]:
    model, (x, y) = adapter.estimator, scene.points.T
    epsilon = model.epsilon_ if scene.estimator_name == "NuSVR" else model.epsilon
    ticks = np.linspace(scene.bounds[0], scene.bounds[1], CURVE_RESOLUTION)
    predictions = model.predict(x[:, None])
    curve = model.predict(ticks[:, None])
    lower, middle, upper = (np.c_[ticks, curve + side * epsilon] for side in (-1, 0, 1))
    projections = np.c_[x, np.clip(y, predictions - epsilon, predictions + epsilon)]
    slacks = np.stack([scene.points, projections], axis=1)[projections[:, 1] != y]
    lines = {"boundary": [middle], "margins": [lower, upper], "slacks": slacks}
    regions = [[0, _serialize_lines(scene, [np.vstack([lower, upper[::-1]])])]]
    shapes = {name: _serialize_lines(scene, polylines) for name, polylines in lines.items()}
    return shapes | {"regions": regions}


def _serialize_lines(scene: Scene, lines: Any) -> list[list[float]]:
    """Flatten each line to [x0, y0, x1, y1, ...] in the page's data coordinates."""
    if isinstance(lines, np.ndarray):  # segments, of shape (n, 2, 2)
        return (lines + scene.origin).round(3).reshape(-1, 4).tolist()
    return [(line + scene.origin).round(3).ravel().tolist() for line in lines]
