"""Generates the Python program that fits and plots the model shown on the page."""

import json
from typing import Any

import numpy as np

from widemargin.explorer.scene import FileSelection, Scene


def generate_code(scene: Scene) -> str:
    imports = ["import matplotlib.pyplot as plt", "import widemargin"]
    if scene.file is None:
        X, y = scene.get_training_data()
        lines = [f"X = {X.tolist()}"] + ([] if y is None else [f"y = {y.tolist()}"])
        lines += ["", f"model = {_format_estimator(scene, scene.parameters)}"]
    else:
        imports += [
            "from sklearn.frozen import FrozenEstimator",
            "from sklearn.pipeline import make_pipeline",
            "from sklearn.preprocessing import StandardScaler",
            "from widemargin.explorer import read_table",
        ]
        lines = _generate_file_code(scene, scene.file)
    arguments = "X" if scene.task == "outliers" else "X, y"
    lines += [f"model.fit({arguments})", f"print(widemargin.margins(model, {arguments}))"]
    plot_function = "tube" if scene.task == "regression" else "boundary"
    lines += [f"widemargin.plot.{plot_function}(model, {arguments})", "plt.show()"]
    return "\n".join([*imports, "", *lines])


def _generate_file_code(scene: Scene, file: FileSelection) -> list[str]:
    """Return code that uses the file's column names and units.

    The scaler is fitted to all rows, to match the page's axes.
    """
    names = [axis["name"] for axis in file.axes]
    means, stds = (np.array([axis[key] for axis in file.axes]) for key in ("mean", "std"))
    feature_names = names[:1] if scene.task == "regression" else names
    class_column = file.class_column if scene.task == "classification" else None
    options = ({"classes": class_column["name"]} if class_column else {}) | file.read_options
    arguments = _format_arguments({"numbers": names} | options)
    lines = [
        f"table = read_table({_format_literal(file.path)}, {arguments})",
        f"columns = {_format_literal(feature_names)}",
        "scaler = StandardScaler().fit(table[columns])",
    ]
    if scene.origin.any():
        shift = scene.origin[: len(feature_names)].tolist()
        lines += [f"scaler.mean_ += scaler.scale_ * {shift}  # the kernel takes no negative values"]
    is_from_file = file.row_indices >= 0
    lines += ["", "# The rows on the page. To use them all, write table = table.dropna() instead."]
    lines += [f"table = table.loc[{file.row_indices[is_from_file].tolist()}]"]
    added_points = means + stds * (scene.points + scene.origin)[~is_from_file]
    for number, (point, label) in enumerate(
        zip(added_points, scene.labels[~is_from_file], strict=True), 1
    ):
        row_values = dict(zip(names, (float(f"{value:.10g}") for value in point), strict=True))
        row_values |= {class_column["name"]: class_column["names"][label]} if class_column else {}
        lines += [f'table.loc["added {number}"] = {_format_literal(list(row_values.values()))}']
    lines += ["X = table[columns]"]
    parameters = scene.parameters
    if scene.task == "regression":
        lines += [f"y = table[{_format_literal(names[1])}]"]
        lines += ["", "# C and epsilon are in the units of y: the sliders times its std."]
        scaled_names = (name for name in ("C", "epsilon") if name in parameters)
        parameters = parameters | {
            name: float(f"{parameters[name] * stds[1]:.6g}") for name in scaled_names
        }
    elif class_column:
        lines += [f"y = table[{_format_literal(class_column['name'])}]", ""]
    return [
        *lines,
        f"model = make_pipeline(FrozenEstimator(scaler), {_format_estimator(scene, parameters)})",
    ]


def _format_estimator(scene: Scene, parameters: dict[str, Any]) -> str:
    return f"widemargin.{scene.estimator_name}({_format_arguments(parameters)})"


def _format_arguments(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={_format_literal(value)}" for name, value in values.items())


def _format_literal(value: Any) -> str:
    """Return `repr(value)`, but with strings in double quotes."""
    if isinstance(value, list):
        return f"[{', '.join(map(_format_literal, value))}]"
    is_plain_text = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if is_plain_text else repr(value)
