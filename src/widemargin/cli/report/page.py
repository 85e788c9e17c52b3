"""Assembles the report, and renders its last section, which describes the SVM."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from widemargin import plot
from widemargin.automatic import summary
from widemargin.automatic.base import AutoEstimator
from widemargin.cli.input_summary import InputSummary
from widemargin.cli.report import columns, markup, outliers, scores
from widemargin.cli.report.context import MAX_LISTED_ROWS, ReportContext
from widemargin.cli.report.markup import (
    Html,
    render_figure,
    render_grid,
    render_subsection,
    render_tag,
)
from widemargin.engine.runtime.arrays import Array
from widemargin.formats.atomic import open_atomic
from widemargin.inspection.geometry import compute_margins
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.inspection.results import format_boundary_name, format_column_header
from widemargin.plot import style

# The search is plotted only if it tried at least this many parameter settings.
MIN_PLOTTED_SETTINGS = 4


def write_report(
    path: Path,
    model: AutoEstimator,
    X: Any,
    y: Any,
    source: str,
    target: Any,
    row_indices: Array | None = None,
    input_summary: InputSummary | None = None,
) -> None:
    """Write the report to `path`. `row_indices` gives the index in the file of each row of `X`."""
    row_numbers = 1 + (np.arange(X.shape[0]) if row_indices is None else row_indices)
    context, report = ReportContext(ModelAdapter(model), X, y, row_numbers), model.report_
    if y is None:
        title = f"Unusual rows in {source}"
        headline, sections = outliers.render_outlier_sections(context)
    else:
        target = style.format_name(target or "the label")
        title, headline = f"Predicting {target} in {source}", "There were too few rows for a score."
        sections = columns.render_importance_section(context)
        if report["held_out"] is not None:
            headline = scores.format_headline(report["held_out"])
            sections = markup.join_html(scores.render_held_out_sections(context), sections)
    leaks = report["possible_leaks"]
    page = markup.render_page(
        title,
        render_tag("p", headline),
        render_tag("p", summary.format_leak_warning(leaks), css_class="warning") if leaks else "",
        sections,
        columns.render_preprocessing_section(context, input_summary or InputSummary()),
        _render_model_section(context, target),
    )
    with open_atomic(path) as stream:
        stream.write(page.encode(errors="replace"))


def _render_model_section(context: ReportContext, target: Any) -> Html:
    model, X, y = context.model, context.X, context.y
    subsections = []
    if y is not None:  # a 2-D projection cannot show why a row is an outlier
        draw = plot.tube if context.adapter.is_regressor else plot.boundary
        figure = render_figure("The model and the rows", draw, model, X, pd.Series(y, name=target))
        caption = "These are training rows, which a model fits better than it will fit new ones."
        subsections.append(render_subsection("The model and its rows", caption, figure))
    if model.cv_results_ is not None and len(model.cv_results_["params"]) >= MIN_PLOTTED_SETTINGS:
        caption = "By cross-validation on training rows. Higher is better."
        subsections.append(
            render_subsection(
                "The first search", caption, render_figure("Scores", plot.tuning, model)
            )
        )
    settings = f"{model.report_['estimator']}({summary.format_params(model.report_['settings'])})"
    remarks = markup.render_list([f"the model is {settings}", *model.report_["remarks"]])
    margins = "" if y is None else _render_margins(context)
    return markup.render_section("The model", remarks, render_grid(*subsections), margins)


def _render_margins(context: ReportContext) -> Html:
    margins = compute_margins(context.adapter, context.X, context.y)
    roles = margins[0].role_names[1:]
    worst = sorted(margins, key=lambda margin: (-margin.counts[roles[-1]], margin.width))
    worst = worst[:MAX_LISTED_ROWS]
    rows = [
        [
            format_boundary_name(margin.classes, style.MAX_NAME_LENGTH)
            if margin.classes
            else margin.name
        ]
        + [margin.format_statistics().get(name, "") for name in ("width", *roles)]
        for margin in worst
    ]
    headings = [
        "",
        "width",
        *(format_column_header(role).replace("misclassified", "wrong") for role in roles),
    ]
    caption = "The margin's width, and how many training rows lie on it or beyond it."
    if len(worst) < len(margins):
        caption += f" These are the worst {len(worst)} of {len(margins):,} boundaries."
    return render_subsection(
        "The margin", caption, markup.render_table(headings, rows, range(1, len(headings)))
    )
