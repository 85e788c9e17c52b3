"""widemargin train"""

import contextlib
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from widemargin.automatic.base import AutoEstimator
from widemargin.automatic.classification import AutoSVC
from widemargin.automatic.outliers import AutoOneClassSVM
from widemargin.automatic.regression import AutoSVR
from widemargin.automatic.summary import format_printable
from widemargin.cli import column_options, labels, targets
from widemargin.cli.input_summary import InputSummary
from widemargin.engine.runtime.arrays import Array
from widemargin.engine.runtime.extras import import_extra
from widemargin.formats.model_files.model_file import save
from widemargin.formats.readers.data_files import DataBatch, read_all_rows
from widemargin.formats.readers.sources import ReadOptions
from widemargin.tables.cells import parse_cell_number
from widemargin.tables.column_names import find_column
from widemargin.tables.schema import infer_decimal_mark
from widemargin.tables.table import Table

CONNECT_TIMEOUT_SECONDS = 10
_ESTIMATORS = {"classification": AutoSVC, "regression": AutoSVR, "outliers": AutoOneClassSVM}


class TargetOptions(NamedTuple):
    """The options that define the learning task. None means inferred from the data, or unused."""

    target: str | None
    task: str | None
    literal_labels: bool | None
    group: str | None


class _TrainingData(NamedTuple):
    y: Array | None
    task: str
    is_used: Array  # a mask of the file's rows
    summary: InputSummary
    target_type: Any = None  # the column type by which a regression's target was parsed


def connect_to_scheduler(scheduler: str | None) -> contextlib.AbstractContextManager[Any]:
    if scheduler is None:
        return contextlib.nullcontext()
    try:
        return import_extra("distributed", "dask").Client(
            scheduler, timeout=CONNECT_TIMEOUT_SECONDS
        )
    except OSError:
        raise ValueError(f"No Dask scheduler answers at {scheduler}.") from None


def train_model(
    data_path: Path,
    output_path: Path,
    report_path: Path | None,
    target_options: TargetOptions,
    settings: dict[str, Any],
    fixed_params: dict[str, Any],
    read_options: ReadOptions,
) -> tuple[dict[str, Any], str]:
    batch = read_all_rows(data_path, target_options.target, read_options)
    _require_target(data_path, batch, target_options.target, target_options.task)
    declarations = dict(settings["columns"])
    declaration = _pop_target_declaration(declarations, batch)
    training_data = _prepare_training_data(
        str(data_path), batch, target_options, declaration, read_options
    )
    batch, y = batch.take_rows(training_data.is_used), training_data.y
    if y is not None:
        targets.reject_total_row(y, training_data.is_used.nonzero()[0], str(data_path))
    table = Table(X := batch.X, first_column_number=batch.first_index or 0)
    if isinstance(X, pd.DataFrame):
        declarations = column_options.add_file_formats(declarations, X, read_options)
        if training_data.task == "regression":
            target_table = Table({"target": batch.y.array})
            table.decimal_hint = infer_decimal_mark(target_table) or table.decimal_hint
    columns = {
        name: options["type"] if list(options) == ["type"] else options
        for name, options in declarations.items()
    }
    model = _create_estimator(
        training_data.task, settings | {"columns": columns or None}, fixed_params
    )
    is_weighted = batch.weights is not None and (batch.weights != 1).any()
    model.fit(table, y, batch.weights if is_weighted else None, groups=target_options.group)
    if isinstance(model, AutoSVR):
        model.target_parser_ = training_data.target_type
    metadata = {
        "target": batch.target_name,
        "header": read_options.header,
        "first_index": batch.first_index,
    }
    save(model, output_path, notes=metadata)
    lines = [model.summary(), "", *training_data.summary.format_lines()]
    lines += ["Rows are weighted by the file's instance weights"] * bool(is_weighted)
    if report_path is not None:
        from widemargin.cli.report import write_report

        row_indices, input_summary = training_data.is_used.nonzero()[0], training_data.summary
        write_report(
            report_path, model, X, y, data_path.name, batch.target_name, row_indices, input_summary
        )
        lines.append(f"Report in {report_path}")
    report = model.report_ | {
        "target": batch.target_name,
        "rows_without_target": training_data.summary.missing_target_count,
        "blank_rows": training_data.summary.blank_row_count,
        "output": str(output_path),
    }
    return report, "\n".join([*lines, f"Saved to {output_path}"])


def _pop_target_declaration(
    declarations: column_options.Declarations, batch: DataBatch
) -> dict[str, Any]:
    """Remove and return the options that name the target, as in --category TARGET."""
    if batch.target_name is not None:
        names = [batch.target_name, *batch.X.columns]
        for name in declarations:
            if find_column(names, name) == 0:
                if declarations[name]["type"] not in ("category", "number", "duration"):
                    raise ValueError(f"The target {name!r} must be a category, number or duration.")
                return declarations.pop(name)
    return {}


def _prepare_training_data(
    source: str,
    batch: DataBatch,
    target_options: TargetOptions,
    declaration: dict[str, Any],
    read_options: ReadOptions,
) -> _TrainingData:
    is_blank = batch.find_blank_rows()
    summary = InputSummary(blank_row_count=int(is_blank.sum()))
    task, literal = target_options.task, target_options.literal_labels
    if task == "outliers" or batch.y is None:
        return _TrainingData(None, "outliers", ~is_blank, summary)
    is_categorical = isinstance(batch.y.dtype, pd.CategoricalDtype)
    if declaration.get("type") == "category" or (is_categorical and not declaration):
        task, literal = task or "classification", literal is not False
    elif declaration:
        task = task or "regression"
    literal = False if task == "regression" else literal
    is_verbatim, label_cells = is_categorical and literal, labels.get_label_cells(batch.y)
    has_target = (
        batch.y.notna().to_numpy()
        if is_verbatim
        else labels.get_present_mask(label_cells, literal, source)
    )
    if not has_target.any():
        raise ValueError(f"{source}: no row has a target.")
    missing_targets = label_cells[~has_target & ~is_blank]
    summary.missing_target_count = len(missing_targets)
    summary.missing_target_spellings = sorted(
        set(map(labels.normalize_spelling, missing_targets)) - {""}
    )
    y, name, formats = batch.y[has_target], batch.target_name, read_options.column_formats
    if pd.api.types.is_list_like(y.iloc[0]):
        raise ValueError(f"{source}: the target {name!r} must have one value per row, not several.")
    if task is None:  # dates are classes in either order of day and month
        target_type = targets.infer_target_type(batch.X, y, name, {"day_first": False} | formats)
        task = targets.infer_task(batch.take_rows(has_target).X, y, name, target_type)
    if task == "regression":
        options = formats | (declaration if declaration.get("type") != "category" else {})
        target_type = targets.infer_target_type(batch.X, y, name, {"type": "number"} | options)
        numbers = targets.parse_regression_target(y, target_type, source)
        is_inferred = target_options.task is None and not declaration
        summary.is_task_ambiguous = (
            is_inferred and len(np.unique(numbers)) <= targets.MAX_NUMBERED_CLASSES
        )
        return _TrainingData(numbers, task, has_target, summary, target_type)
    if is_verbatim or (declaration and literal):
        class_labels = labels.convert_declared_labels(
            y if is_verbatim else y.map(labels.normalize_spelling)
        )
    else:
        class_labels, summary.merged_labels = labels.parse_class_labels(
            label_cells[has_target], literal, source
        )
    return _TrainingData(class_labels, task, has_target, summary)


def _require_target(
    data_path: Path, batch: DataBatch, target: str | None, task: str | None
) -> None:
    if batch.y is not None or (task == "outliers" and target is None):
        return
    if not isinstance(batch.X, pd.DataFrame):
        raise ValueError(f"{data_path} has no labels. For outlier detection, add --task outliers.")
    names = ", ".join(format_printable(name) for name in batch.X.columns[:60])
    cause = (
        "Name the column to predict with --target"
        if target is None
        else f"{data_path} has no column {target!r}"
    )
    raise ValueError(f"{cause}. The columns are: {names}.")


def _create_estimator(
    task: str, settings: dict[str, Any], fixed_params: dict[str, Any]
) -> AutoEstimator:
    model = _ESTIMATORS[task](**settings, verbose=sys.stderr.isatty())
    fixed_params = dict(fixed_params)
    if "gamma" in fixed_params and (number := parse_cell_number(fixed_params["gamma"])) is not None:
        fixed_params["gamma"] = number
    if task == "classification":
        if {"C", "nu"} <= set(fixed_params):
            raise ValueError("-C and --nu both set the regularisation; give only one.")
        fixed_params.setdefault("probability", not {"C", "nu"} & set(fixed_params))
        if "balance" in fixed_params:
            fixed_params["class_weight"] = "balanced" if fixed_params.pop("balance") else None
    if unsupported := [name for name in fixed_params if name not in model.get_params()]:
        option = "-C" if unsupported[0] == "C" else f"--{unsupported[0]}"
        raise ValueError(f"{option} has no meaning for {task}.")
    return model.set_params(**fixed_params)
