"""Formatting an automatic estimator's `report_` as text."""

import itertools
import math
import operator
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES, Kernel

# The most columns or classes that are listed one by one.
MAX_LISTED_ITEMS = 40
MAX_CONFUSION_CLASSES, MAX_RELEVANT_COLUMNS = 20, 20
MAX_NAME_LENGTH, MAX_HEADING_LENGTH = 32, 50


def format_printable(text: Any, limit: int = MAX_NAME_LENGTH) -> str:
    """One line of at most `limit` characters, with control characters escaped."""
    characters = (" " if unicodedata.category(char) == "Zs" else char for char in str(text))
    line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in characters)
    if len(line) <= limit:
        return line
    suffix_length = (limit - 3) // 3
    return f"{line[: limit - 3 - suffix_length]}...{line[len(line) - suffix_length :]}"


def format_number(value: float, digits: int = 4) -> str:
    """Use an exponent only for very large and very small values."""
    return f"{value:,.0f}" if 10**digits - 0.5 <= abs(value) < 1e12 else f"{value:.{digits}g}"


def format_grid(rows: Sequence[Sequence[Any]], align: str = ">") -> list[str]:
    """Indented lines. The first column is left-aligned, and the others follow `align`."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    specs = [f"{align if index else '<'}{width}" for index, width in enumerate(widths)]
    return ["  " + "  ".join(map(format, map(str, row), specs)).rstrip() for row in rows]


def get_relevant_params(estimator: Any) -> dict[str, Any]:
    """The hyperparameters that affect the fitted model."""
    params = estimator.get_params()
    kernel = params.get("kernel", "linear")
    names = ["kernel", "C", "nu", "budget", "epsilon", "loss", "n_components"]
    names += (
        Kernel.from_name(kernel).definition.parameters if kernel in BUILTIN_KERNEL_NAMES else ()
    )
    if len(fitted_nus := np.unique(getattr(estimator, "nu_", ()))) == 1:
        params["nu"] = float(fitted_nus[0])
    return {name: params[name] for name in names if name in params}


def format_params(params: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={value:.4g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in params.items()
    )


def _format_score_rows(metrics: Mapping[str, Any]) -> list[list[str]]:
    """Each score's name, value and baseline. The first value has its standard error."""
    baselines = {
        name: f"(trivial baseline {format_number(value)})"
        for name, value in metrics["baselines"].items()
    }
    rows = [
        [name, format_number(value, 5), baselines.get(name, "")]
        for name, value in metrics["scores"].items()
    ]
    if 0 < (standard_error := metrics.get("standard_error", 0.0)) < math.inf:
        rows[0][1] += f" +- {format_number(standard_error, 2)}"
    return rows


def format_metric_lines(metrics: Mapping[str, Any]) -> list[str]:
    lines = format_grid(_format_score_rows(metrics), "<")
    for table in format_class_rows(metrics), _format_confusion_rows(metrics):
        lines += ["", *format_grid(table)] if table else []
    return lines


def format_class_rows(
    metrics: Mapping[str, Any], max_name_length: int = MAX_NAME_LENGTH
) -> list[list[str]]:
    """A header, and each class's scores. Of many classes, only those with the lowest recall."""
    score_names = "precision", "recall", "AUC", "average precision"
    entries = list(zip(metrics.get("classes", []), metrics.get("by_class", []), strict=False))
    heading = "class"
    if len(entries) > MAX_LISTED_ITEMS:
        heading = f"the worst {MAX_LISTED_ITEMS} of {len(entries):,} classes"
        entries = sorted(entries, key=lambda entry: entry[1]["recall"] or 0)[:MAX_LISTED_ITEMS]
    rows = [
        [format_printable(label, max_name_length), f"{scores['rows']:,}"]
        + ["-" if scores.get(name) is None else f"{scores[name]:.3f}" for name in score_names]
        for label, scores in entries
    ]
    return [[heading, "rows", *score_names], *rows] if rows else []


def _format_confusion_rows(metrics: Mapping[str, Any]) -> list[list[Any]]:
    """A header and the confusion matrix; empty if there are no classes, or too many."""
    if not 0 < len(classes := metrics.get("classes", [])) <= MAX_CONFUSION_CLASSES:
        return []
    names = [format_printable(name) for name in classes]
    body = [[name, *row] for name, row in zip(names, metrics["confusion"], strict=True)]
    if sum(map(len, names)) > MAX_HEADING_LENGTH:  # number the classes instead
        body = [[f"{number}: {name}", *row] for number, (name, *row) in enumerate(body, 1)]
        names = [str(number + 1) for number in range(len(names))]
    return [["true \\ predicted", *names], *body]


def _format_column_rows(columns: Sequence[Sequence[str]]) -> list[list[str]]:
    """`columns` are (name, text) pairs. Of many columns, those with the same text share a row."""
    if len(columns) <= MAX_LISTED_ITEMS:
        return [[format_printable(name), text] for name, text in columns]
    rows, get_text = [], operator.itemgetter(1)
    for text, group in itertools.groupby(sorted(columns, key=get_text), get_text):
        names = [format_printable(name) for name, _ in group]
        suffix = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        rows.append([", ".join(names[:3]) + suffix, text])
    return rows


def _format_relevance_rows(report: Mapping[str, Any]) -> list[list[str]]:
    """The columns with a visible importance, in descending order."""
    ranking = sorted(enumerate(report["relevance"] or []), key=lambda entry: -entry[1])
    rows = [
        [format_printable(report["columns"][column][0]), f"{importance:.1%}"]
        for column, importance in ranking[:MAX_RELEVANT_COLUMNS]
        if importance >= 0.0005
    ]
    if rows and (unlisted := [importance for _, importance in ranking[len(rows) :]]):
        rows.append([f"the other {len(unlisted):,}", f"{sum(unlisted):.1%}"])
    return rows


def format_leak_warning(names: Sequence[str]) -> str:
    listing = ", ".join(map(format_printable, names[:MAX_LISTED_ITEMS]))
    return (
        f"Possible leak: {'each of ' * (len(names) > 1)}{listing} alone gives a nearly perfect "
        "score. Drop any column that is not known at the time of a prediction."
    )


def format_summary(report: Mapping[str, Any]) -> str:
    lines = [f"Task: {report['task']}, on {report['rows']:,} rows", "", "Columns"]
    lines += format_grid(_format_column_rows(report["columns"]), "<")
    if relevance_rows := _format_relevance_rows(report):
        lines += ["", "Relevance", *format_grid(relevance_rows)]
    lines += ["", f"Model: {report['estimator']}({format_params(report['settings'])})"]
    lines += [f"  {remark}" for remark in report["remarks"]]
    lines += [f"\n{format_leak_warning(leaks)}"] if (leaks := report["possible_leaks"]) else []
    if (metrics := report["held_out"]) is None:
        return "\n".join([*lines, "", "Too few rows to hold any out for a score."])
    lines += ["", f"On {metrics['rows']:,} held-out rows, unseen by preprocessing and tuning"]
    lines += format_metric_lines(metrics)
    if known_metrics := report.get("held_out_known"):
        names = " and ".join(map(format_printable, report["identifiers"]))
        lines += ["", f"Those scores are for unseen values of {names}. For known values:"]
        lines += format_grid(_format_score_rows(known_metrics), "<")
    return "\n".join(lines)
