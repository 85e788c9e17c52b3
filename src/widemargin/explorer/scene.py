"""Parses and validates the page's request: its points and model parameters."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from widemargin import public
from widemargin.engine.kernels.definitions import DEFINITIONS, Kernel
from widemargin.engine.runtime.arrays import Array
from widemargin.explorer.file_columns import MAX_CLASSES

MAX_POINTS, MAX_COORDINATE, MAX_DEGREE = 2000, 1e5, 10
# Maps (task, formulation) to the estimator's name and the parameters that have sliders.
FORMULATIONS = {
    ("classification", "hard"): ("MaxMarginClassifier", ()),
    ("classification", "budget"): ("MaxMarginClassifier", ("budget",)),
    ("classification", "C"): ("SVC", ("C",)),
    ("classification", "nu"): ("NuSVC", ("nu",)),
    ("regression", "C"): ("SVR", ("C", "epsilon")),
    ("regression", "nu"): ("NuSVR", ("C", "nu")),
    ("outliers", "nu"): ("OneClassSVM", ("nu",)),
}
KERNEL_SLIDERS = {definition.name: definition.parameters for definition in DEFINITIONS}


class FileSelection(NamedTuple):
    """The columns and rows of the user's file that the points come from."""

    path: str
    read_options: dict[str, Any]
    axes: list[dict[str, Any]]  # each with its name, mean and std
    class_column: dict[str, Any] | None  # the column's name, and its class names
    row_indices: Array  # each point's row in the file, or -1 if the user added or moved it


@dataclasses.dataclass(frozen=True)
class Scene:
    task: str
    estimator_name: str
    parameters: dict[str, Any]
    points: Array  # (n, 2)
    labels: Array  # class indices
    bounds: Array  # left, right, bottom, top
    class_names: list[str]
    origin: Array  # add to `points` and `bounds` to get the page's data coordinates
    file: FileSelection | None
    may_adjust: bool  # whether an infeasible budget or a raised nu may be replaced

    @classmethod
    def from_request(cls, request: Any, table: dict[str, Any] | None = None) -> "Scene":
        try:
            estimator_name, slider_names = FORMULATIONS[request["task"], request["formulation"]]
            slider_names += KERNEL_SLIDERS[request["kernel"]]
            parameters = {name: float(request["sliders"][name]) for name in slider_names}
            raw_points = request["points"]  # each is [x, y, label] or [x, y, label, row_index]
            point_matrix = np.array([point[:3] for point in raw_points], float).reshape(
                len(raw_points), 3
            )
            file = None
            if table is not None and request.get("columns"):
                row_indices = np.array([(*point, -1)[3] for point in raw_points], np.intp)
                file = _get_file_selection(table, request["columns"], row_indices)
            bounds = np.array(request["bounds"], float).reshape(4)
            given_names = [str(name) for name in request.get("class_names", [])]
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"Invalid request: {error!r}") from None
        if len(point_matrix) > MAX_POINTS:
            raise ValueError(f"The explorer takes at most {MAX_POINTS:,} points.")
        if (
            not (abs(np.append(point_matrix, bounds)) <= MAX_COORDINATE).all()
            or (bounds[1::2] <= bounds[::2]).any()
        ):
            raise ValueError(
                f"Coordinates must lie within ±{MAX_COORDINATE:g}, and bounds must be "
                "[left, right, bottom, top] with left < right and bottom < top."
            )
        n_classes = len(file.class_column["names"]) if file and file.class_column else MAX_CLASSES
        if not np.isin(point_matrix[:, 2], range(n_classes)).all():
            raise ValueError(f"Labels must be integers from 0 to {n_classes - 1}.")
        if "degree" in parameters:
            if parameters["degree"] not in range(MAX_DEGREE + 1):
                raise ValueError(f"degree must be an integer from 0 to {MAX_DEGREE}.")
            parameters["degree"] = int(parameters["degree"])
        points = np.ascontiguousarray(point_matrix[:, :2])
        labels = point_matrix[:, 2].astype(np.intp)
        class_names = [
            *given_names,
            *(f"class {label}" for label in range(len(given_names), MAX_CLASSES)),
        ]
        parameters = {"kernel": request["kernel"]} | parameters
        origin = np.zeros(2)
        if not Kernel.from_name(request["kernel"]).definition.metric.allows_negatives:
            origin = np.vstack([points, bounds[::2]]).min(axis=0).clip(max=0)
        points, bounds = points - origin, bounds - origin.repeat(2)
        fields = points, labels, bounds, class_names, origin, file
        return cls(
            request["task"], estimator_name, parameters, *fields, bool(request.get("adjust"))
        )

    def get_training_data(self) -> tuple[Array, Array | None]:
        """Return X and y. A regression predicts a point's y coordinate from its x coordinate."""
        if self.task == "regression":
            return self.points[:, :1], self.points[:, 1]
        return self.points, self.labels if self.task == "classification" else None

    def create_estimator(self, **overrides: Any) -> Any:
        return public.import_public_object(self.estimator_name)(**self.parameters | overrides)


def _get_file_selection(table: dict[str, Any], columns: Any, row_indices: Array) -> FileSelection:
    axes = [table["numeric_columns"][columns[axis]] for axis in ("x_column", "y_column")]
    class_columns = table["class_columns"]
    class_column = class_columns[columns["class_column"]] if class_columns else None
    return FileSelection(table["path"], table["read_options"], axes, class_column, row_indices)
