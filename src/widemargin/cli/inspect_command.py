"""widemargin inspect"""

from pathlib import Path
from typing import Any

from widemargin.automatic.base import AutoEstimator
from widemargin.automatic.summary import format_grid, format_printable
from widemargin.formats.inner_estimator import unwrap_model
from widemargin.formats.model_files import model_file

MAX_LISTED_VALUES = 30


def inspect_model(path: Path) -> tuple[dict[str, Any], str]:
    model, metadata = model_file.load_with_notes(path)
    estimator = unwrap_model(model).estimator
    properties = {
        "class": type(model).__name__,
        "target": metadata.get("target"),
        "classes": model.classes_.tolist() if hasattr(model, "classes_") else None,
        "input columns": model.n_features_in_,
        "model features": estimator.n_features_in_,
        "support vectors": len(estimator.support_) if hasattr(estimator, "support_") else None,
        "optimality gap": getattr(estimator, "kkt_gap_", getattr(estimator, "dual_gap_", None)),
        "probabilities": hasattr(model, "predict_proba"),
    }
    lines = format_grid(
        [[name, _format_value(value)] for name, value in properties.items() if value is not None],
        "<",
    )
    report = {name.replace(" ", "_"): value for name, value in properties.items()}
    if isinstance(model, AutoEstimator):
        preprocessor = model.preprocessor_
        identifier_columns = {record.column for record in model.identifier_offsets_}
        report["schema"] = {
            preprocessor.notes[entry.column].name: entry.get_options()
            for entry in preprocessor.schema
            if entry.column not in identifier_columns
        }
        return report | model.report_, "\n".join([model.summary(), "", "File", *lines])
    return report | {"settings": estimator.get_params()}, "\n".join([repr(estimator), *lines])


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(format_printable, value[:MAX_LISTED_VALUES])) + ", ..." * (
            len(value) > MAX_LISTED_VALUES
        )
    return f"{value:.2g}" if isinstance(value, float) else format_printable(value)
