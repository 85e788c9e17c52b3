"""widemargin predict and widemargin evaluate, which both process the file in batches."""

import contextlib
import json
import sys
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_classifier, is_outlier_detector, is_regressor

from widemargin.automatic.base import AutoEstimator
from widemargin.automatic.summary import format_metric_lines
from widemargin.cli.csv_output import encode_csv, encode_csv_row
from widemargin.cli.model_input import (
    get_kept_columns,
    load_model,
    prepare_input,
    reject_format_conflicts,
)
from widemargin.cli.score_accumulator import ScoreAccumulator
from widemargin.engine.runtime.arrays import Array
from widemargin.formats.atomic import open_atomic
from widemargin.formats.inner_estimator import precompute_decision_values
from widemargin.formats.readers.data_files import read_batches
from widemargin.formats.readers.sources import ReadOptions


class PredictOptions(NamedTuple):
    """The output format, and the columns to write besides the predictions."""

    probability: bool
    scores: bool
    coverage: float | None  # of the prediction intervals, if they are requested
    threshold: float | None
    keep: list[str]
    as_json: bool


def write_predictions(
    model_path: Path,
    data_path: Path,
    output_path: Path | None,
    read_options: ReadOptions,
    options: PredictOptions,
) -> None:
    model, metadata, read_options = load_model(model_path, read_options)
    _validate_options(model, options)
    accumulator, blank_count = ScoreAccumulator(model, read_options.column_formats), 0
    with open_output(output_path) as stream, reject_format_conflicts(data_path):
        batches = read_batches(data_path, metadata.get("target"), read_options)
        for batch_index, batch in enumerate(batches):
            is_blank = batch.find_blank_rows()
            blank_count += int(is_blank.sum())
            # A plain estimator takes no missing cells, so a blank row gets empty outputs.
            is_used = ~is_blank | isinstance(model, AutoEstimator)
            used_rows = batch.take_rows(is_used)
            outputs = _compute_outputs(
                model, prepare_input(model, used_rows.X, read_options), options
            )
            columns = get_kept_columns(data_path, batch, options.keep, outputs)
            columns |= {name: _pad_unused_rows(values, is_used) for name, values in outputs.items()}
            stream.write(_encode_columns(columns, options.as_json, has_header=batch_index == 0))
            if batch.y is not None and (is_classifier(model) or is_regressor(model)):
                accumulator.add_batch(used_rows.y, outputs["prediction"])
        stream.flush()
    if blank_count:
        warnings.warn(f"Rows whose cells are all empty: {blank_count:,}.", stacklevel=1)
    if accumulator.unknown_label_counts:
        warnings.warn(accumulator.describe_unknown_labels(), stacklevel=1)
    if accumulator.n_scored and not accumulator.has_mismatched_classes():
        name, score = next(iter(accumulator.compute_assessment()["scores"].items()))
        score_text = f"{100 * score:.5g}%" if name == "accuracy" else f"{score:.4g}"
        line = f"{name} {score_text} on {accumulator.n_scored:,} labelled rows"
        print(line, file=sys.stderr if output_path is None else sys.stdout)


def _pad_unused_rows(values: Array, is_used: Array) -> list[Any]:
    cells = np.full(len(is_used), None)
    cells[is_used] = values
    return cells.tolist()


def _encode_columns(columns: dict[str, list[Any]], as_json: bool, has_header: bool) -> bytes:
    if not as_json:
        return encode_csv_row(columns) * has_header + encode_csv(list(columns.values()))
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    encoder = json.JSONEncoder(default=str)
    return "".join(f"{encoder.encode(record)}\n" for record in records).encode()


def open_output(output_path: Path | None) -> contextlib.AbstractContextManager[Any]:
    return (
        contextlib.nullcontext(sys.stdout.buffer)
        if output_path is None
        else open_atomic(output_path)
    )


def _validate_options(model: Any, options: PredictOptions) -> None:
    needs_probabilities = options.probability or options.threshold is not None
    if needs_probabilities and not hasattr(model, "predict_proba"):
        raise ValueError("This model has no probabilities. Train a classifier with --probability.")
    if options.threshold is not None and len(model.classes_) != 2:
        raise ValueError(f"--threshold takes two classes; this model has {len(model.classes_)}.")
    if options.scores and is_regressor(model):
        raise ValueError("A regression has no scores besides its predictions.")
    if options.coverage is not None and not hasattr(model, "predict_interval"):
        raise ValueError("Only a regression from widemargin train or AutoSVR has intervals.")


def _compute_outputs(model: Any, X: Any, options: PredictOptions) -> dict[str, Array]:
    if options.probability or options.scores:
        model, X = precompute_decision_values(model, X)
    probabilities = model.predict_proba(X) if options.probability or options.threshold else None
    if probabilities is not None and options.threshold is not None:
        columns = {"prediction": model.classes_[(probabilities[:, 1] >= options.threshold) * 1]}
    else:
        columns = {"prediction": model.predict(X)}
    if probabilities is not None and options.probability:
        columns |= _split_class_columns("probability", model, probabilities)
    if options.scores:
        columns |= _split_class_columns("score", model, model.decision_function(X))
    if options.coverage is not None:
        columns["lower"], columns["upper"] = model.predict_interval(X, options.coverage).T
    return columns


def evaluate_model(
    model_path: Path,
    data_path: Path,
    target: str | None,
    normal_label: str | None,
    read_options: ReadOptions,
) -> tuple[dict[str, Any], str]:
    model, metadata, read_options = load_model(model_path, read_options)
    if normal_label is not None and not is_outlier_detector(model):
        raise ValueError("--normal-label is for an outlier detector.")
    needs_target = bool(target or normal_label) or not is_outlier_detector(model)
    target, blank_count = target or metadata.get("target"), 0
    accumulator = ScoreAccumulator(model, read_options.column_formats, normal_label)
    with reject_format_conflicts(data_path):
        for batch in read_batches(data_path, target, read_options):
            if batch.y is None and needs_target:
                column_name = repr(target) if target else "target"
                raise ValueError(f"{data_path} has no {column_name} column; see --target.")
            blank_count += int((is_blank := batch.find_blank_rows()).sum())
            if is_blank.all():
                continue
            batch = batch.take_rows(~is_blank)
            X = prepare_input(model, batch.X, read_options)
            cached_model, X = (
                (model, X) if is_regressor(model) else precompute_decision_values(model, X)
            )
            accumulator.add_batch(
                batch.y,
                cached_model.predict(X),
                _compute_ranking_scores(cached_model, X),
                hasattr(model, "predict_proba"),
            )
    if not accumulator.n_scored:
        raise ValueError(f"{data_path}: no row has a target.")
    if accumulator.has_mismatched_classes():
        raise ValueError(f"{data_path}: {accumulator.describe_unknown_labels()}")
    if accumulator.unknown_label_counts:
        warnings.warn(
            f"{accumulator.describe_unknown_labels()} They count as errors.", stacklevel=1
        )
    result = accumulator.compute_assessment() | {
        "rows_without_target": accumulator.n_skipped,
        "blank_rows": blank_count,
    }
    lines = [f"On {accumulator.n_scored:,} rows", *format_metric_lines(result)]
    if "normal_label" in result:
        lines.append(
            f"\nEvery label but {accumulator.normal_label!r} is an outlier; see --normal-label."
        )
    if accumulator.n_skipped:
        lines.append(f"\nRows left out for having no target: {accumulator.n_skipped:,}")
    if blank_count:
        lines.append(f"\nBlank rows left out: {blank_count:,}")
    return result, "\n".join(lines)


def _compute_ranking_scores(model: Any, X: Any) -> Array | None:
    """Return probabilities if the model has them, and otherwise per-class decision values."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(X)
    is_per_pair = getattr(model, "decision_function_shape", "") == "ovo" and len(model.classes_) > 2
    return None if is_regressor(model) or is_per_pair else model.decision_function(X)


def _split_class_columns(prefix: str, model: Any, values: Array) -> dict[str, Array]:
    if values.ndim == 1:
        return {prefix: values}
    is_per_class = getattr(model, "decision_function_shape", "ovr") == "ovr" or prefix != "score"
    names = model.classes_.tolist() if is_per_class else range(values.shape[1])
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}
