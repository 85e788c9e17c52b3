"""Migrating automatic models, with their preprocessing records, from older format versions."""

import itertools
import math
import re
from typing import Any

import numpy as np

from widemargin.engine.runtime.arrays import to_dense
from widemargin.formats.model_files.saved_object import SavedObject

# The version 3 names of the version 2 records and fields.
_RECORD_NAMES = {
    "Target": "TargetTransform",
    "Intervals": "ConformalIntervals",
    "Numbers": "NumericEncoder",
    "SparseNumbers": "SparseNumericEncoder",
    "Categories": "CategoryColumn",
    "Dates": "DateColumn",
    "Format1Dates": "DateColumn",
    "Words": "TextColumn",
    "Warps": "PiecewiseLinearTransform",
}
_FIELD_NAMES = {
    "Target": {"floor": "lower_bound", "ceiling": "upper_bound"},
    "Intervals": {"limits": "design_bounds", "errors": "scaled_residuals"},
    "DecisionRule": {"goal": "metric", "cut": "decision_offset"},
    "Numbers": {
        "fills": "fill_values",
        "tailed": "asinh_indices",
        "widths": "asinh_scales",
        "centres": "centers",
        "flagged": "indicator_indices",
        "limits": "drift_bounds",
    },
    "Categories": {
        "names": "categories",
        "flags_others": "has_other_indicator",
    },
    "Dates": {"centre": "center", "is_clock": "is_time_of_day"},
    "Words": {"words": "vocabulary", "weight": "row_norm"},
    "Warps": {"kept": "feature_indices"},
    "Preprocessor": {
        "names": "column_names",
        "first_number": "first_column_number",
        "usual_faults": "training_anomaly_fractions",
        "warps": "feature_transform",
        "mixing": "projection",
    },
    "Format1Dates": {"centre": "center", "is_clock": "is_time_of_day"},
}
# Version 2 quotes a training cell in the note of a numeric column that has text.
_QUOTED_CELL = re.compile(r"""(?<=of them text), such as (['"])(?:\\.|(?!\1).)*\1""")


def migrate_automatic_version_1(model: SavedObject) -> None:
    """Edit an AutoSVC, AutoSVR or AutoOneClassSVM in place. Its `estimator_` is migrated first."""
    preprocessor = model.fields["preprocessor_"]
    for record in preprocessor, *preprocessor.fields["encoders"]:
        record.fields = _make_version_2_fields(record.class_name) | record.fields
    if model.class_name == "AutoSVC":
        model.fields["decision_rule_"] = None
        model.fields["report_"]["tuned_for"] = "accuracy"
        _restore_class_weights(model)
    if model.class_name == "AutoSVR":
        identity = {"power": 1.0, "shift": 0.0, "slope": 1.0, "offset": 0.0}
        bounds = {"floor": -math.inf, "ceiling": math.inf}
        scale = model.fields.pop("target_scale_")
        model.fields["target_"] = SavedObject("Target", {"scale": scale} | identity | bounds)
        model.fields["intervals_"] = None
        model.fields["report_"]["tuned_for"] = "negative mean squared error"


def _make_version_2_fields(record_name: str) -> dict[str, Any]:
    """The fields that version 2 added to a record, with the values that reproduce version 1."""
    fields: dict[str, dict[str, Any]] = {
        "Preprocessor": {"first_number": 0, "usual_faults": None, "warps": None, "mixing": None},
        "Numbers": {"forms": {}, "limits": None},
        "Categories": {"aliases": {}, "flags_others": False, "ignores_only_case": True},
        "Dates": {"is_clock": False},
        "Words": {"analyzer": "word", "ngram_range": (1, 1)},
    }
    return fields.get(record_name, {})


def _restore_class_weights(model: SavedObject) -> None:
    """Version 1 folded the class weights into the sample weights, but `margins` needs them."""
    estimator, remarks = model.fields["estimator_"], model.fields["report_"]["remarks"]
    assert model.parameters is not None and estimator.parameters is not None
    class_weight = model.parameters["class_weight"]
    if any(remark.startswith("classes weighted equally") for remark in remarks):
        class_weight = "balanced"
    if class_weight in (None, "auto"):
        return
    estimator.parameters["class_weight"] = class_weight
    if estimator.class_name == "SVC" and isinstance(class_weight, dict):
        labels = estimator.fields["classes_"].tolist()
        weights = [float(class_weight.get(label, 1)) for label in labels]
        estimator.fields["class_weight_"] = np.array(weights)
    elif estimator.class_name == "SVC" and estimator.fields["n_support_"].all():
        # Class sizes are not stored, but any multiplier at its upper bound equals C * class weight.
        n_support = estimator.fields["n_support_"]
        multipliers = abs(to_dense(estimator.fields["dual_coef_"]))
        bounds = np.maximum.reduceat(multipliers.max(axis=0), n_support.cumsum() - n_support)
        estimator.fields["class_weight_"] = bounds / estimator.parameters["C"]


def migrate_automatic_version_2(model: SavedObject) -> None:
    """Edit an AutoSVC, AutoSVR or AutoOneClassSVM in place."""
    preprocessor = model.fields["preprocessor_"].fields
    preprocessor["notes"] = [_parse_column_note(*note) for note in preprocessor["notes"]]
    _fill_version_1_fields(preprocessor, model.fields["report_"])
    _rename_records(list(model.fields.values()))
    _build_schema(model.fields["preprocessor_"].fields)
    for note in model.fields["report_"].get("columns", ()):
        note[1] = _QUOTED_CELL.sub("", note[1])


def _build_schema(preprocessor: dict[str, Any]) -> None:
    """Replace the list of encoders by one type per column, and the shared numeric encoder."""
    encoders = preprocessor.pop("encoders")
    numeric = encoders.pop(0) if encoders and "column" not in encoders[0].fields else None
    entries = {encoder.fields["column"]: encoder for encoder in encoders}
    for encoder in encoders:
        if encoder.class_name == "CategoryColumn":
            folds_case_only = encoder.fields.pop("ignores_only_case")
            encoder.fields["matching"] = "case_folded" if folds_case_only else "normalized"
    if numeric and numeric.class_name == "NumericEncoder":
        del numeric.fields["known_text"]
        units, forms = numeric.fields.pop("units"), numeric.fields.pop("forms")
        for column, form in forms.items():
            entries[column] = _make_number(column, form, units.get(column), entries.get(column))
    preprocessor["numeric_encoder"] = numeric
    preprocessor["schema"] = [
        entries.get(column)
        or SavedObject("DroppedColumn", {"column": column, "reason": note.fields["description"]})
        for column, note in enumerate(preprocessor["notes"] if entries else ())
    ]


def _make_number(
    column: int, form: str, unit: str | None, categories: SavedObject | None
) -> SavedObject:
    from widemargin.tables import cells  # here, since a plain estimator loads without `tables`

    fields = {"column": column, "units": {unit: 1.0} if unit else {}, "is_boolean": form == "truth"}
    if categories is None:
        return SavedObject("DurationColumn" if form == "duration" else "NumberColumn", fields)
    # Version 3 finds a code by its value, and version 2 by its text, such as "5 kg".
    for name in categories.fields["categories"]:
        number = cells.parse_cell_number(name.removesuffix((unit or "").casefold()))
        if (alias := cells.normalize_category(number)) not in (
            "",
            *categories.fields["categories"],
        ):
            categories.fields["aliases"].setdefault(alias, name)
    return SavedObject("CodeColumn", fields | {"categories": categories, "is_strict": True})


def _rename_records(values: list[Any]) -> None:
    for value in values:
        if isinstance(value, list):
            _rename_records(value)
        elif isinstance(value, SavedObject) and value.parameters is None:
            _rename_records(list(value.fields.values()))
            field_names = _FIELD_NAMES.get(value.class_name, {})
            value.fields = {field_names.get(key, key): item for key, item in value.fields.items()}
            value.class_name = _RECORD_NAMES.get(value.class_name, value.class_name)


def _parse_column_note(name: str, text: str) -> SavedObject:
    """Version 2 stores the status as a fixed prefix or suffix, where no quoted cell can occur."""
    status, text = "used", _QUOTED_CELL.sub("", text)
    if (description := text.removeprefix("dropped: ")) != text:
        status = "dropped"
    elif (description := text.removesuffix("; pruned, as it earned no weight")) != text:
        status = "pruned"
    return SavedObject("ColumnNote", {"name": name, "status": status, "description": description})


def _fill_version_1_fields(preprocessor: dict[str, Any], report: dict[str, Any]) -> None:
    """Version 2 leaves fields empty in a model of version 1, even when it saves that model again.

    Such a model has no training statistics to detect drift with. Infinite limits, and training
    anomaly fractions of 1, ensure that it reports none.
    """
    columns = []
    for encoder in preprocessor["encoders"]:
        fields = encoder.fields
        if encoder.class_name == "Numbers":
            numeric_columns = fields["columns"].tolist()
            columns += numeric_columns
            fields["forms"] = dict.fromkeys(numeric_columns, "plain") | fields["forms"]
            if fields["limits"] is None:
                fields["limits"] = np.outer([-np.inf, np.inf], np.ones(len(numeric_columns)))
        elif "column" in fields:
            columns.append(fields["column"])
    if preprocessor["usual_faults"] is None:
        anomalies = "empty", "unreadable", "unseen", "far"
        preprocessor["usual_faults"] = dict.fromkeys(itertools.product(columns, anomalies), 1.0)
    for key in "relevance", "tuned_for", "groups":
        report.setdefault(key, None)
    report.setdefault("possible_leaks", [])
