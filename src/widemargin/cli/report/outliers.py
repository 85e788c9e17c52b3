"""Report sections for outlier detection: the flagged rows, and the columns responsible."""

from typing import Any

import numpy as np
import pandas as pd

from widemargin.automatic.summary import format_number, format_printable
from widemargin.cli.report import columns, markup
from widemargin.cli.report.context import ROW_NUMBERING_NOTE, ReportContext
from widemargin.cli.report.markup import (
    Html,
    render_figure,
    render_grid,
    render_subsection,
    render_table,
    render_tag,
)
from widemargin.engine.runtime.arrays import Array, to_dense
from widemargin.plot import style
from widemargin.tables import cells
from widemargin.tables.column_types import EmbeddingColumn, NumberColumn
from widemargin.tables.table import Table

MAX_LISTED_OUTLIERS, MAX_CAUSES = 20, 3
# A column is listed if its contribution exceeds this fraction of the row's largest.
MIN_CAUSE_FRACTION = 0.2


def render_outlier_sections(context: ReportContext) -> tuple[str, Html]:
    """Return the page's headline sentence and its outlier sections."""
    adapter, assessment = context.adapter, context.model.report_["held_out"]
    scores = adapter.estimator.decision_function(adapter.compute_input_features(context.X))
    flagged = scores.argsort(kind="stable")[: np.sum(scores < 0)]
    headline = f"The model flags {len(flagged):,} of the {len(scores):,} rows as unusual."
    headline += " That fraction is set by --nu, and is not an estimate of the true outlier rate."
    if assessment is not None:
        (flagged_fraction,) = assessment["scores"].values()
        headline += f" Of {assessment['rows']:,} held-out rows, it flagged {flagged_fraction:.1%}."
    caption = "A row is flagged if its score is below 0. Check the lowest scores first."
    histogram = render_subsection(
        "The scores of all rows", caption, render_figure("Scores", _draw_scores, scores)
    )
    if not len(flagged):
        return headline, markup.render_section("The unusual rows", histogram)
    contributions = (-to_dense(context.explain_rows(flagged).require_contributions())).clip(0)
    names = context.column_names
    rows = [
        [
            context.row_numbers[row_index],
            format_number(scores[row_index], 3),
            _render_causes(context, names, row_index, row_contributions),
        ]
        for row_index, row_contributions in zip(
            flagged[:MAX_LISTED_OUTLIERS], contributions, strict=False
        )
    ]
    caption = (
        f"These {len(rows)} are training rows. A value may be typical by itself, and unusual only "
        f"in combination with the row's other values. {ROW_NUMBERING_NOTE}"
    )
    outlier_table = render_subsection(
        "The worst rows",
        caption,
        render_table(["row", "score", "what makes it unusual"], rows, [0, 1]),
    )
    ranking_caption = (
        f"Each column's contribution to the low scores of the {len(contributions):,} worst rows."
    )
    ranking = render_subsection(
        "Columns that make rows unusual",
        ranking_caption,
        columns.render_ranking(names, contributions.sum(axis=0)),
    )
    return headline, markup.render_section(
        "The unusual rows", render_grid(outlier_table, render_tag("div", ranking, histogram))
    )


def _render_causes(
    context: ReportContext, names: list[str], row_index: int, contributions: Array
) -> Html:
    top_columns = np.argsort(-contributions, kind="stable")[:MAX_CAUSES]
    is_listed = contributions[top_columns] > MIN_CAUSE_FRACTION * contributions.max()
    return markup.join_html(
        *(
            render_tag(
                "div",
                render_tag("b", style.format_name(names[column])),
                _describe_cell(context, row_index, column),
            )
            for column in top_columns[is_listed]
        )
    )


def _describe_cell(context: ReportContext, row_index: int, column_index: int) -> str:
    X, schema = context.X, context.model.preprocessor_.schema
    column = (
        X.iloc[:, column_index]
        if isinstance(X, pd.DataFrame)
        else pd.Series(to_dense(X[:, [column_index]])[:, 0])
    )
    if not (text := cells.normalize_cell_text(cell := column.iloc[row_index])):
        return "is empty"
    if column.dtype.kind in "fiu":
        return f"is {format_number(cell, 6)} (median {format_number(column.median())})"
    if isinstance(entry := schema[column_index], EmbeddingColumn):
        return "is an unusual list of numbers"
    if isinstance(entry, NumberColumn) and not entry.is_boolean:
        median = np.nanmedian(entry.parse_column(Table(X)).values)
        return f"is {format_printable(text)} (median {format_number(median)})"
    count = int((column == cell).sum())
    return f"is “{format_printable(text, 60)}” (in {count:,} of {len(column):,} rows)"


def _draw_scores(scores: Array, ax: Any) -> None:
    bin_width = np.ptp(scores) / 40 or 1.0
    # One edge is at 0, so that no bin mixes flagged and unflagged rows.
    edges = bin_width * np.arange(scores.min() // bin_width, scores.max() // bin_width + 2)
    groups, colors = [scores[scores >= 0], scores[scores < 0]], style.COLORS[:2]
    ax.hist(groups, edges, stacked=True, log=True, color=colors, label=["usual", "flagged"])
    ax.axvline(0, label="threshold", **style.DASHED)
    ax.locator_params(axis="x", nbins=5)
    ax.yaxis.set_major_formatter("{x:,g}")
    ax.tick_params(axis="y", which="minor", labelleft=False)
    style.set_labels_and_title(ax, ["score", "rows, on a logarithmic scale"], "")
    style.add_legend(ax, ax.get_legend_handles_labels()[0])
