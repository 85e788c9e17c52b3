"""Report sections on the held-out scores and errors of a classifier or a regressor."""

from typing import Any

import numpy as np

from widemargin import plot
from widemargin.automatic import summary
from widemargin.automatic.summary import format_number
from widemargin.cli.report import markup
from widemargin.cli.report.context import MAX_LISTED_ROWS, ROW_NUMBERING_NOTE, ReportContext
from widemargin.cli.report.markup import (
    Html,
    render_figure,
    render_grid,
    render_subsection,
    render_table,
    render_tag,
)
from widemargin.plot import style
from widemargin.plot.predictions import collect_classifier_predictions

# The largest confusion matrix that fits a phone, and the longest class name used as a heading.
MAX_CONFUSION_CLASSES, MAX_HEADING_LENGTH = 7, 5
# A class is rare if its size is below this fraction of the mean class size.
RARE_CLASS_FRACTION = 2 / 3
METRIC_DESCRIPTIONS = {
    "accuracy": "the fraction of rows that are classified correctly",
    "balanced accuracy": "the same, if all classes were equally common",
    "macro F1": "precision and recall in one, averaged over the classes",
    "AUC": "how often a row of a class is ranked above one that is not",
    "average precision": "precision, averaged over all thresholds",
    "log loss": "the error of the probabilities; lower is better",
    "R2": "the fraction of the variance that the model explains",
    "RMSE": "the root of the mean squared error",
    "MAE": "the mean absolute error",
}


def format_headline(assessment: dict[str, Any]) -> str:
    scores, baselines = assessment["scores"], assessment["baselines"]
    prefix = f"On {assessment['rows']:,} rows that it had not seen, the model"
    if "accuracy" in scores:
        return (
            f"{prefix} was right for {scores['accuracy']:.1%}. Always predicting the majority "
            f"class would be right for {baselines['accuracy']:.1%}."
        ) + _describe_rarest_class(assessment)
    return (
        f"{prefix} was off by {format_number(scores['MAE'], 3)} on average. Its root mean squared "
        f"error is {format_number(scores['RMSE'], 3)}, where always predicting the mean gives "
        f"{format_number(baselines['RMSE'], 3)}."
    )


def _describe_rarest_class(assessment: dict[str, Any]) -> str:
    """Report a rare class's recall and precision, which accuracy does not reflect."""
    classes = zip(assessment["classes"], assessment["by_class"], strict=True)
    label, metrics = min((item for item in classes if item[1]["rows"]), key=lambda i: i[1]["rows"])
    if metrics["rows"] * len(assessment["classes"]) > RARE_CLASS_FRACTION * assessment["rows"]:
        return ""
    text = f" Of the {metrics['rows']:,} in the rarest class, {style.format_name(label)}, it found "
    text += f"{metrics['recall']:.0%}"
    if metrics["recall"]:
        text += f", and {metrics['precision']:.0%} of its predictions of that class were right"
    return f"{text}."


def render_held_out_sections(context: ReportContext) -> Html:
    assessment = context.model.report_["held_out"]
    baselines = {name: format_number(value) for name, value in assessment["baselines"].items()}
    rows = [
        [
            render_tag("div", render_tag("b", f"{name}:"), METRIC_DESCRIPTIONS.get(name, "")),
            format_number(value),
            baselines.get(name, ""),
        ]
        for name, value in assessment["scores"].items()
    ]
    caption = (
        f"These figures come from {assessment['rows']:,} held-out rows, which neither "
        "preprocessing nor tuning saw. The trivial model knows nothing of the columns."
    )
    if assessment["standard_error"] > 0:
        rows[0][1] += f" ± {format_number(assessment['standard_error'], 2)}"
        caption += " ± is one standard error."
    scores = render_table(["score", "model", "trivial"], rows, [1, 2])
    if context.adapter.is_classifier:
        figures = _render_classification_plots(context.model)
        errors = _render_class_errors(context, assessment)
        untested_warning = _render_untested_warning(context)
    else:
        figures = _render_regression_plots(context.model)
        errors, untested_warning = [_render_largest_errors(context)], Html()
    return markup.join_html(
        markup.render_section(
            "How good it is",
            render_tag("p", caption),
            untested_warning,
            scores,
            render_grid(*figures),
        ),
        markup.render_section(
            "Where it errs", render_tag("p", "On the same held-out rows."), render_grid(*errors)
        ),
    )


def _render_untested_warning(context: ReportContext) -> Html:
    classes = context.adapter.classes
    if not len(untested_classes := classes[~np.isin(classes, context.model.held_out_["truth"])]):
        return Html()
    names = ", ".join(map(style.format_name, untested_classes[:MAX_LISTED_ROWS]))
    if len(untested_classes) > MAX_LISTED_ROWS:
        names += f" and {len(untested_classes) - MAX_LISTED_ROWS:,} more"
    return render_tag(
        "p", f"These classes have no held-out row, and so no score: {names}.", css_class="warning"
    )


def _render_classification_plots(model: Any) -> list[Html]:
    if len(set(model.held_out_["truth"].tolist())) < 2:
        return []
    plot_functions = {"ROC curve": plot.roc, "Precision and recall": plot.precision_recall}
    if model.held_out_["are_probabilities"]:
        plot_functions["Calibration"] = plot.calibration
    return [render_figure(name, draw, model) for name, draw in plot_functions.items()]


def _render_regression_plots(model: Any) -> list[Html]:
    plot_functions = {"Residuals": plot.residuals}
    plot_functions |= {} if model.held_out_["bounds"] is None else {"Intervals": plot.intervals}
    return [render_figure(name, draw, model) for name, draw in plot_functions.items()]


def _render_class_errors(context: ReportContext, assessment: dict[str, Any]) -> list[Html]:
    headings, *rows = (
        row[:4] for row in summary.format_class_rows(assessment, style.MAX_NAME_LENGTH)
    )
    caption = (
        "Precision is the fraction of a class's predictions that are correct. Recall is the "
        "fraction of its rows that are found."
    )
    by_class = render_subsection("By class", caption, render_table(headings, rows, [1, 2, 3]))
    names, counts = (
        list(map(style.format_name, assessment["classes"])),
        np.array(assessment["confusion"]),
    )
    if counts.trace() == counts.sum():
        return [by_class, render_subsection("Confusions", "It got every held-out row right.")]
    render_confusions = (
        _render_confusion_matrix if len(names) <= MAX_CONFUSION_CLASSES else _render_top_confusions
    )
    return [by_class, render_confusions(names, counts), _render_confident_errors(context)]


def _render_confusion_matrix(names: list[str], counts: Any) -> Html:
    headings = names
    if max(map(len, names)) > MAX_HEADING_LENGTH:
        headings = [chr(ord("A") + index) for index in range(len(names))]
        names = [f"{letter}: {name}" for letter, name in zip(headings, names, strict=True)]
    rows = [
        [
            name,
            *(
                render_tag("mark", count) if count and true_class != predicted_class else count
                for predicted_class, count in enumerate(row_counts)
            ),
        ]
        for true_class, (name, row_counts) in enumerate(zip(names, counts, strict=True))
    ]
    caption = "A row for each true class, and a column for each prediction. Errors are marked."
    return render_subsection(
        "Confusions", caption, render_table(["", *headings], rows, range(1, len(names) + 1))
    )


def _render_top_confusions(names: list[str], counts: Any) -> Html:
    errors = counts * ~np.eye(len(names), dtype=bool)
    listed_count = min(MAX_LISTED_ROWS, (errors > 0).sum())
    flat_indices = np.argsort(-errors, axis=None, kind="stable")[:listed_count]
    rows = [
        [
            names[true_class],
            names[predicted_class],
            render_tag("mark", count),
            f"{count / counts[true_class].sum():.0%}",
        ]
        for (true_class, predicted_class), count in zip(
            np.c_[divmod(flat_indices, len(names))], errors.flat[flat_indices], strict=True
        )
    ]
    caption = f"These are {errors.flat[flat_indices].sum():,} of the {errors.sum():,} errors."
    headings = ["true class", "predicted class", "rows", "of its class"]
    return render_subsection(
        "The commonest confusions", caption, render_table(headings, rows, [2, 3])
    )


def _render_confident_errors(context: ReportContext) -> Html:
    outputs, row_indices = (
        collect_classifier_predictions(context.model, None, None),
        context.model.held_out_["rows"],
    )
    misclassified = np.flatnonzero(outputs.y_true != outputs.y_pred)
    true_class_scores = outputs.scores[misclassified, outputs.y_true[misclassified]]
    rows = [
        [context.row_numbers[row_indices[row]]]
        + [
            style.format_name(outputs.classes[class_indices[row]])
            for class_indices in (outputs.y_true, outputs.y_pred)
        ]
        for row in misclassified[true_class_scores.argsort(kind="stable")[:MAX_LISTED_ROWS]]
    ]
    caption = f"Their true class scored lowest, so check their labels. {ROW_NUMBERING_NOTE}"
    return render_subsection(
        "The worst rows", caption, render_table(["row", "true class", "predicted class"], rows, [0])
    )


def _render_largest_errors(context: ReportContext) -> Html:
    row_indices, y_true, predictions = (
        context.model.held_out_[key] for key in ("rows", "truth", "predicted")
    )
    absolute_errors = abs(y_true - predictions)
    rows = [
        [
            context.row_numbers[row_indices[row]],
            format_number(y_true[row]),
            format_number(predictions[row]),
        ]
        for row in np.argsort(-absolute_errors, kind="stable")[:MAX_LISTED_ROWS]
    ]
    median, percentile_90 = (
        format_number(error, 3) for error in np.quantile(absolute_errors, [0.5, 0.9])
    )
    caption = f"Half of the errors are within {median}, and 90% within {percentile_90}. "
    caption += ROW_NUMBERING_NOTE
    return render_subsection(
        "The worst rows",
        caption,
        render_table(["row", "true value", "prediction"], rows, [0, 1, 2]),
    )
