import numpy as np
import pandas as pd
import pytest

from widemargin.tables import supervised_checks
from widemargin.tables.drift_detection import DriftReport
from widemargin.tables.preprocessor_fitting import fit_preprocessor
from widemargin.tables.row_grouping import find_row_groups
from widemargin.tables.schema import infer_schema
from widemargin.tables.table import Table

N_ROWS = 300
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=N_ROWS)
TIMESTAMPS = pd.Timestamp("2016-01-01") + pd.to_timedelta(RNG.integers(0, 2_000_000, N_ROWS), "min")
DAYS, SECONDS = TIMESTAMPS.normalize(), RNG.integers(1, 3000, N_ROWS) * 60
JOBS = [f"{a}{b}" for a in ("data", "sales", "lead", "web") for b in map(chr, range(97, 123))]


def infer_kind(name, cells, user_kinds=None):
    table = Table(pd.DataFrame({name: cells, "noise": NOISE}))
    return infer_schema(table, user_kinds, True)[0].type_name


def fit_column(cells, kind=None):
    user_kinds = {"value": kind} if kind else None
    table = Table(pd.DataFrame({"value": cells}))
    return fit_preprocessor(table, infer_schema(table, user_kinds, True), scale=True)


def transform_column(preprocessor, cells):
    table, drift = Table(pd.DataFrame({"value": cells})), DriftReport()
    return preprocessor.transform(table, drift), drift.format_warnings(
        table, preprocessor.training_anomaly_fractions
    )


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("anything", 70_000 + 3 * np.arange(N_ROWS), "drop"),
        ("anything", -np.cumsum(RNG.integers(1, 9, N_ROWS)), "drop"),
        ("NO", RNG.permutation(N_ROWS) * 7, "number"),
        ("ticket", [f"T-{n}" for n in RNG.permutation(N_ROWS)], "drop"),
        ("price_index", RNG.permutation(N_ROWS), "number"),
        ("area", np.sort(RNG.lognormal(9, 1, N_ROWS).round()), "number"),
        ("zip", [f"{n:05d}" for n in RNG.integers(0, 40, N_ROWS) * 997], "code"),
        ("level", np.where(NOISE < 0.5, "None", NOISE.astype(str)), "code"),
        ("rank", [f"{n % 40}{['st', 'nd', 'rd', 'th'][n % 4]}" for n in range(N_ROWS)], "category"),
        ("drive", RNG.choice(list("4444fr"), N_ROWS), "code"),
        ("job", [f"{a} {b}" for a, b in RNG.choice(JOBS, (N_ROWS, 2))], "text"),
        ("title", ["".join(RNG.choice(list("好坏电影很不看"), 6)) for _ in range(N_ROWS)], "text"),
        ("age", RNG.choice(["10-14", "15-19", "20-24", "10-40"], N_ROWS), "category"),
        ("month", RNG.choice(["May", "June", "Sat"], N_ROWS), "category"),
        ("size", RNG.choice(["3M", "2X", "1-2"], N_ROWS), "category"),
        ("day", DAYS.strftime("%Y%m%d").astype(int), "date"),
        ("quarter", DAYS.to_period("Q").astype(str), "date"),
        ("result", RNG.choice(["1:0", "2:2", "0:3"], N_ROWS), "category"),
        ("big", RNG.integers(19_000_000, 21_000_000, N_ROWS), "number"),
        ("clock", TIMESTAMPS.strftime("%I:%M %p"), "date"),
        ("lap", [f"0:{seconds // 3000:02d}:{seconds % 60:02d}" for seconds in SECONDS], "duration"),
    ],
)
def test_column_type_is_inferred_from_its_cells(name, cells, kind):
    assert infer_kind(name, cells) == kind


def test_user_kind_overrides_the_inferred_kind():
    assert infer_kind("id", np.arange(N_ROWS), {"ID": "number"}) == "number"
    preprocessor, _ = fit_column(RNG.integers(0, 9, N_ROWS), kind="category")
    assert "categories" in preprocessor.notes[0].description
    preprocessor, _ = fit_column(TIMESTAMPS.as_unit("s").astype(int), kind="date")
    assert "date" in preprocessor.notes[0].description
    with pytest.raises(ValueError, match=r"'zpi', which does not exist.*'zip'"):
        infer_kind("zip", NOISE, {"zpi": "drop"})
    for kind in "number", "date":
        with pytest.raises(ValueError, match=f"'value' holds no {kind}s"):
            fit_column(["red", "green"] * 5, kind=kind)


@pytest.mark.parametrize(
    "cells",
    [
        *map(DAYS.strftime, ("%d-%b-%y", "%Y%m%d", "%m/%d/%y", "%a %d %B %Y")),
        *map(DAYS.strftime, ("%Y-%m-%dT%H:%M:%SZ", "%Y.%m.%d", "%d %b %Y 01:00 +0100")),
        DAYS.strftime("%Y%m%d").astype(float),
        (DAYS - pd.Timestamp("1899-12-30")).days,
        DAYS.date,
    ],
    ids=lambda cells: str(cells[0]),
)
def test_date_format_may_differ_from_training(cells):
    preprocessor, expected = fit_column(DAYS.strftime("%m/%d/%Y"))
    features, messages = transform_column(preprocessor, cells)
    np.testing.assert_allclose(features, expected, atol=1e-9)
    assert not messages


def test_sentinel_date_counts_as_missing():
    np.testing.assert_array_equal(
        *(fit_column([last, *DAYS.astype(str)])[1] for last in ("9999-12-31", ""))
    )


def test_ambiguous_date_uses_the_training_day_order():
    for date_format in "%m/%d/%Y", "%d/%m/%Y":
        preprocessor, _ = fit_column(DAYS.strftime(date_format))
        day = pd.DatetimeIndex(["2017-03-04"])
        actual = transform_column(preprocessor, day.strftime(date_format))[0]
        np.testing.assert_allclose(actual, transform_column(preprocessor, day)[0])


def test_time_of_day_and_duration_formats_give_the_same_features():
    preprocessor, expected = fit_column(TIMESTAMPS.strftime("%H:%M"))
    for cells in TIMESTAMPS.strftime("%I:%M %p"), TIMESTAMPS.time, TIMESTAMPS:
        np.testing.assert_allclose(transform_column(preprocessor, cells)[0], expected, atol=1e-6)
    durations = pd.to_timedelta(SECONDS, "s")
    duration_texts = [f"{seconds // 3600}h {seconds // 60 % 60}min" for seconds in SECONDS]
    for cells in (
        durations.astype(str),
        duration_texts,
        [duration.isoformat() for duration in durations],
    ):
        np.testing.assert_allclose(fit_column(cells)[1], fit_column(durations)[1])
        np.testing.assert_allclose(
            transform_column(fit_column(durations)[0], cells)[0], fit_column(durations)[1]
        )


@pytest.mark.parametrize("training_values", [("no", "yes"), (False, True), (0, 1), ("N", "Y")])
@pytest.mark.parametrize("query_values", [("NO", "Yes"), (False, True), (0.0, 1.0), ("f", "t")])
def test_boolean_spellings_give_the_same_features(training_values, query_values):
    preprocessor, expected = fit_column([training_values[flag] for flag in (NOISE > 0).tolist()])
    features, messages = transform_column(
        preprocessor, [query_values[flag] for flag in (NOISE > 0).tolist()]
    )
    assert (features == expected).all() and not messages


def test_unicode_variants_and_trailing_minus_signs_are_normalized():
    preprocessor, expected = fit_column(["New York", "Oslo", "Acme Inc."] * 4)
    cells = ["new\N{NO-BREAK SPACE}york", "\uff2f\uff53\uff4c\uff4f", "Acme Inc"] * 4
    assert (transform_column(preprocessor, cells)[0] == expected).all()
    trailing_minus_texts = [f"{abs(value)}{'-' * bool(value < 0)}" for value in NOISE]
    np.testing.assert_allclose(fit_column(trailing_minus_texts)[1], fit_column(NOISE)[1])


@pytest.mark.parametrize(
    ("training_cells", "query_cells", "phrase"),
    [
        (NOISE, NOISE * 60 + 500, "far outside"),
        (NOISE, NOISE * np.nan, "empty"),
        (["a", "b"] * 50, ["c"] * 20, "absent from the training data"),
        (["a", "b"] * 50, [None] * 20, "empty"),
        (DAYS, ["soon"] * 20, "cannot be parsed"),
        (
            ["the film was good or not"] * 9 + ["so was it all then"] * 9,
            ["gut"] * 20,
            "absent from the training data",
        ),
        (NOISE, NOISE + 1, None),
        (np.where(NOISE < 1.3, np.nan, NOISE), [np.nan] * 20, None),
        (["a", "b"] * 50, ["c"], None),
        (DAYS, DAYS + pd.Timedelta(days=9000), None),
    ],
)
def test_drift_warning_names_the_column_and_the_cause(training_cells, query_cells, phrase):
    is_text = " " in str(training_cells[0])[:4]
    preprocessor, _ = fit_column(training_cells, "text" if is_text else None)
    messages = transform_column(preprocessor, query_cells)[1]
    assert [phrase in text and "'value'" in text for text in messages] == [True] * bool(phrase)


def test_target_reveals_category_codes_and_uninformative_text(rng):
    store, age = rng.integers(100, 130, (2, 900))
    job, name = ([f"{a} {b}" for a, b in rng.choice(JOBS, (900, 2))] for _ in range(2))
    y = rng.normal(size=130)[store] + np.sin(age / 5) + ["data" in title for title in job]
    table = Table(pd.DataFrame({"store": store, "age": age, "job": job, "name": name}))
    refined = supervised_checks.refine_column_kinds(
        table, infer_schema(table, None, True), y[:, None]
    )
    assert [spec.type_name for spec in refined] == ["code", "number", "text", "drop"]


@pytest.mark.parametrize(
    "format_id", [lambda n: f"C{n:04d}", lambda n: n + 1], ids=["text", "number"]
)
def test_identifier_is_detected_by_within_group_similarity(rng, format_id):
    entity_indices = rng.permutation(np.arange(600) // 6)
    frame = pd.DataFrame(rng.normal(size=(100, 4))[entity_indices]).add_prefix("x")
    frame = frame.assign(visit=rng.normal(size=600), branch=rng.integers(0, 60, 600).astype(str))
    table = Table(frame.assign(who=[format_id(n) for n in entity_indices]))
    row_groups = find_row_groups(table, infer_schema(table, None, True), None, infer_groups=True)
    assert [spec.type_name == "drop" for spec in row_groups.columns] == [False] * 6 + [True]
    assert (
        len(set(zip(row_groups.groups, entity_indices, strict=True)))
        == len(set(row_groups.groups))
        == 100
    )


def test_duplicates_are_grouped_unless_expected_by_chance(rng):
    def count_groups(X):
        table = Table(X)
        return len(set(find_row_groups(table, infer_schema(table, None, True), None, True).groups))

    assert count_groups(np.tile(rng.normal(size=(200, 3)), (3, 1))) == 200
    assert count_groups(rng.integers(0, 5, (600, 3))) == 600
