"""Report sections on column and word importance, and on the preprocessing of rows and columns."""

from collections import defaultdict

import numpy as np

from widemargin.cli.input_summary import InputSummary
from widemargin.cli.report import markup
from widemargin.cli.report.context import ReportContext
from widemargin.cli.report.markup import Html, render_grid, render_subsection, render_table
from widemargin.engine.runtime.arrays import Array, to_dense
from widemargin.inspection.word_importance import iter_top_words
from widemargin.plot import style
from widemargin.tables.notes import ColumnStatus

MAX_RANKED_COLUMNS, MAX_WORDS, MAX_WORD_CLASSES, MAX_LISTED_NAMES = 15, 12, 30, 60


def render_ranking(names: list[str], importances: Array) -> Html:
    fractions = importances / (importances.sum() or 1.0)
    ranked_indices = np.argsort(-fractions, kind="stable")[
        : min(MAX_RANKED_COLUMNS, np.sum(fractions >= 5e-4))
    ]
    rows = [
        [
            style.format_name(names[column]),
            f"{fractions[column]:.1%}",
            markup.render_bar(fractions[column] / fractions.max()),
        ]
        for column in ranked_indices
    ]
    if omitted_count := len(names) - len(ranked_indices):
        rows.append(
            [
                f"the other {omitted_count:,}",
                f"{np.delete(fractions, ranked_indices).sum():.1%}",
                "",
            ]
        )
    return render_table(["column", "share", ""], rows, [1])


def render_importance_section(context: ReportContext) -> Html:
    importances = getattr(context.model, "feature_importances_", None)
    if importances is None:
        explanation = context.explain_rows(np.random.default_rng(0).permutation(context.X.shape[0]))
        importances = to_dense(abs(explanation.require_contributions()).sum(axis=0)).ravel()
    caption = (
        "Each column's contribution to the model's predictions on training rows. Correlated "
        "columns split their contribution, and importance does not imply causation."
    )
    ranking = render_subsection(
        "Columns", caption, render_ranking(context.column_names, importances)
    )
    return markup.render_section("What matters", render_grid(ranking, *_render_top_words(context)))


def _render_top_words(context: ReportContext) -> list[Html]:
    adapter, class_indices, names = context.adapter, [1, 0], ["lower values", "higher values"]
    if adapter.is_classifier:
        names = list(map(style.format_name, adapter.classes))
        class_sizes = np.bincount(adapter.encode_class_labels(context.y, context.X.shape[0]))
        class_indices = sorted(np.argsort(-class_sizes, kind="stable")[:MAX_WORD_CLASSES].tolist())
    rows_by_column: dict[int, list[list[str]]] = {}
    for column, class_index, words in iter_top_words(adapter, class_indices, MAX_WORDS):
        word_list = ", ".join(f"“{style.format_name(word)}”" for word in words)
        rows_by_column.setdefault(column, []).append([names[class_index], word_list])
    caption = "The strongest come first."
    caption += f" These are the {len(class_indices)} commonest classes." * (
        len(class_indices) < len(names)
    )
    return [
        render_subsection(
            f"Words in {style.format_name(context.column_names[column])}",
            caption,
            render_table(["they indicate", "words"], rows, []),
        )
        for column, rows in rows_by_column.items()
    ]


def render_preprocessing_section(context: ReportContext, input_summary: InputSummary) -> Html:
    report = context.model.report_
    used, unused = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for note in context.model.preprocessor_.notes:
        if note.status == ColumnStatus.PRUNED:
            unused["the model found no use for it"].append(note.name)
        else:
            group = used if note.status == ColumnStatus.USED else unused
            group[note.description].append(note.name)
    tables = [
        _render_column_notes("Columns that were used", "how", used),
        _render_column_notes("Columns that were left out", "why", unused),
    ]
    usage_text = f"{report['rows']:,} rows of the file were used"
    has_all_rows = input_summary.skipped_row_count == 0
    row_summary = markup.render_list(
        [usage_text + ", and none was left out" * has_all_rows, *input_summary.format_lines()]
    )
    return markup.render_section("What was done to the data", row_summary, render_grid(*tables))


def _render_column_notes(
    title: str, heading: str, names_by_description: dict[str, list[str]]
) -> Html:
    rows = []
    for description, names in names_by_description.items():
        suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" * (len(names) > MAX_LISTED_NAMES)
        rows.append(
            [", ".join(map(style.format_name, names[:MAX_LISTED_NAMES])) + suffix, description]
        )
    return (
        render_subsection(title, "", render_table(["columns", heading], rows, []))
        if rows
        else render_subsection(title, "None.")
    )
