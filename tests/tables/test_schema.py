"""The schema is fixed at training, and alone decides how a cell is parsed."""

import datetime
import decimal
import warnings
import zipfile

import numpy as np
import pandas as pd
import pytest

import widemargin as wm
from widemargin.tables.drift_detection import FormatConflictWarning
from widemargin.tables.schema import infer_column, infer_schema
from widemargin.tables.table import Table

ROW_COUNT = 80
RNG = np.random.default_rng(0)
AMOUNTS, COUNTS = RNG.uniform(1, 5000, ROW_COUNT).round(2), RNG.integers(300, 5000, ROW_COUNT)
TIMESTAMPS = pd.Timestamp("2016-01-01") + pd.to_timedelta(600 * COUNTS + 7, "min")
DAYS = ((TIMESTAMPS - pd.Timestamp(0)) / pd.Timedelta(days=1)).to_numpy()
SWAPPED_MARKS = str.maketrans(",.", ".,")


def format_cells(template, values, has_decimal_comma=False):
    texts = map(template.format, values.tolist())
    return [text.translate(SWAPPED_MARKS) if has_decimal_comma else text for text in texts]


def parse_cells(cells, declaration=None, **other_columns):
    table = Table(pd.DataFrame({"value": cells, **other_columns}))
    return infer_column(table, 0, declaration).parse_column(table).values


def fit_cells(cells, y, declaration=None):
    model = wm.AutoSVR(kernel="linear", C=10, columns=declaration and {"value": declaration})
    return model.fit(pd.DataFrame({"value": cells}), y)


def predict_cells(model, cells):
    return model.predict(pd.DataFrame({"value": cells}))


TRAINING_TABLE = pd.DataFrame(
    {
        "point": format_cells("{:,.2f}", AMOUNTS),
        "comma": format_cells("{:,.2f} kg", AMOUNTS[::-1], True),
        "flag": COUNTS % 2,
        "code": RNG.choice(["4", "4", "07", "1200", "f"], ROW_COUNT),
        "day": TIMESTAMPS.strftime("%m/%d/%Y"),
        "clock": TIMESTAMPS.strftime("%H:%M"),
        "duration": format_cells("PT{}M", COUNTS),
        "town": RNG.choice(["Oslo", "1", "true", ""], ROW_COUNT),
        "declared": pd.Categorical(RNG.choice(["1", "1.0", "True", "NA"], ROW_COUNT)),
        "note": [" ".join(RNG.choice(["oslo", "kg", "12", "ab"], 6)) for _ in COUNTS],
        "vector": list(RNG.normal(size=(ROW_COUNT, 2))),
    }
)
TEXT_CELLS = ["7.500", "7,500", "1,5", "1.5 kg", " 12 ", "+3", "1e3", "1 200", "5-", "4", "F", "1"]
TEXT_CELLS += ["02/11/2024", "25/12/2024", "12/25/2024", "2024-02-11", "2024-02-11T10:00:00+09:00"]
TEXT_CELLS += ["2024-02-11 10:00:00.5", "2024-02-30", "9999-12-31", "12:30", "P1M", "[1, 2]"]
TEXT_CELLS += ["", "NA", "nan", "yes", "Oslo", "Oslo\0x", "1.0", "True", "0x1f", "1_0", None]
TYPED_CELLS = [1, 1.0, True, 7.5, np.nan, pd.NA, pd.NaT, decimal.Decimal("7.500"), [1, 2], 45_000]
TYPED_CELLS += [TIMESTAMPS[0], datetime.date(2024, 2, 11), datetime.timedelta(hours=1)]


@pytest.mark.parametrize(
    ("cells", "dtype"),
    [(TEXT_CELLS, "string[pyarrow]"), (TEXT_CELLS + TYPED_CELLS, object)],
    ids=["arrow", "objects"],
)
def test_row_has_the_same_prediction_alone_and_in_any_batch(rng, cells, dtype):
    model = wm.AutoSVR(kernel="rbf", C=1, gamma=0.001, columns={"clock": {"day_first": True}})
    model.fit(TRAINING_TABLE, AMOUNTS)
    assert all(entry.is_used for entry in model.preprocessor_.schema)
    cells = np.fromiter(cells, object)
    columns = {
        name: np.r_[rng.permutation(cells), rng.permutation(cells)] for name in TRAINING_TABLE
    }
    queries = pd.DataFrame(columns, dtype=dtype)
    with warnings.catch_warnings(action="ignore"):
        expected = np.concatenate([model.predict(queries[row : row + 1]) for row in queries.index])
        for batch_size in 2, 9, 40, len(queries):
            rows = rng.permutation(len(queries))[:batch_size]
            np.testing.assert_allclose(model.predict(queries.iloc[rows]), expected[rows], rtol=1e-9)


@pytest.mark.parametrize("name", ["point", "comma", "flag", "duration", "iso"])
def test_vectorized_parsing_equals_cell_parsing(rng, name):
    frame = TRAINING_TABLE.assign(iso=TIMESTAMPS.astype(str))
    entry = infer_column(Table(frame), frame.columns.get_loc(name))
    random_texts = [
        "".join(rng.choice([*"0123456789.,-e €\xa0"], size)) for size in rng.integers(1, 7, 2000)
    ]
    valid_texts = list(map(repr, rng.lognormal(0, 20, 40).tolist()))
    timestamps = (TIMESTAMPS + pd.to_timedelta(COUNTS, "us")).astype(str).tolist()
    for texts in valid_texts, [*valid_texts, *random_texts * (name != "iso"), ""], timestamps:
        table = Table(pd.DataFrame(dict.fromkeys(frame, texts), dtype="string[pyarrow]"))
        expected = np.array(list(map(entry.parse_cell, texts)), float)
        np.testing.assert_array_equal(entry.parse_column(table).values, expected)


@pytest.mark.parametrize("has_decimal_comma", [False, True])
@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "{:,.2f}",
        "{:.3f}",
        "{:,.2f} €",
        "{:,.2f} kg",
        "{:.7E}",
        "R$ {:,.2f}",
        "USD {:,.2f}",
        "{}MB",
    ],
)
def test_number_formats_give_the_same_values(template, has_decimal_comma):
    cells = format_cells(template, AMOUNTS, has_decimal_comma)
    np.testing.assert_array_equal(parse_cells(cells), AMOUNTS)


@pytest.mark.parametrize(
    "date_format",
    [
        *("%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p", "%H:%M %d. %m. %Y", "%a %d/%m/%Y-%H:%M"),
        *("%d/%b/%Y:%H:%M:%S +0000", "%Y:%m:%d %H:%M:%S", "%d.%m.%Y %H.%M.%S"),
        *("%Y%m%d%H%M", "%G-W%V-%uT%H:%M", "%a %b %d %Y %H:%M:%S GMT+0000 (Universal Time)"),
    ],
)
def test_date_formats_give_the_same_values(date_format):
    np.testing.assert_allclose(parse_cells(TIMESTAMPS.strftime(date_format)), DAYS, rtol=1e-12)


def test_time_zone_is_applied_or_rejected():
    cells = ["2024-03-01T12:00Z", "2024-03-01 21:00 GMT+0900", "Fri, 01 Mar 2024 07:00:00 EST"]
    assert np.ptp(parse_cells(cells)) == 0
    with pytest.raises(ValueError, match=r"'value'.*unknown time zone 'IST'"):
        parse_cells(["2024-03-01 12:00 IST"])


@pytest.mark.parametrize(
    ("cells", "declaration", "expected"),
    [
        (["PT100M", "P1M", "P1W", "P1DT1S"], None, [6000, 2_629_746, 604_800, 86_401]),
        (["59:59", "1:00:00"], None, [3599, 3600]),
        (["1:30", "1:23.5", "2d"], None, [5400, 83.5, 172_800]),
        (["3.04:05:06", "1-00:00:00", "13m38.5s", "5.1s"], None, [273_906, 86_400, 818.5, 5.1]),
        (["1:30"], {"type": "duration", "format": "%M:%S"}, [90]),
    ],
)
def test_durations_are_seconds(cells, declaration, expected):
    np.testing.assert_allclose(parse_cells(cells, declaration), expected)


MAGNITUDE_CELLS = [f"{count / 1000}k" if count >= 1000 else str(count) for count in COUNTS]


@pytest.mark.parametrize(
    ("cells", "declaration", "expected"),
    [
        (format_cells("{:,}", COUNTS, True), {"decimal": ","}, COUNTS),
        (format_cells("{:,}", COUNTS + 1000), {"decimal": "."}, COUNTS + 1000),
        (format_cells("{:,} €", COUNTS + 1000, True), {"decimal": ","}, COUNTS + 1000),
        ([f"{n}{'%' * (n % 2)}" for n in COUNTS.tolist()], {"unit": "%"}, COUNTS),
        (
            [f"{n}{' DR' * (n % 2)}" for n in COUNTS.tolist()],
            {"unit": {"DR": -1}},
            COUNTS * (1 - COUNTS % 2 * 2),
        ),
        (
            [f"{'$¥'[n % 2]}{n}" for n in COUNTS],
            {"unit": {"$": 1, "¥": 2}},
            COUNTS * (1 + COUNTS % 2),
        ),
        (MAGNITUDE_CELLS, {"unit": {"k": 1000}}, COUNTS),
        (["01/02/1970", "02/03/1970"], {"format": "%d/%m/%Y"}, [31, 60]),
        (["13/01/1970", "01/14/1970", "02/01/1970"], {"format": "%d/%m/%Y"}, [12, 13, 1]),
        (["24-01-13", "24-01-14"], {"format": "%y-%m-%d"}, [19735, 19736]),
    ],
)
def test_ambiguous_column_is_rejected_with_the_option_that_settles_it(cells, declaration, expected):
    with pytest.raises(ValueError, match=f"'value'.*{next(iter(declaration))}"):
        parse_cells(cells)
    np.testing.assert_allclose(parse_cells(cells, declaration), expected)


def test_other_columns_settle_a_decimal_mark_only_if_they_are_regular():
    commas, points = format_cells("{}", AMOUNTS, True), format_cells("{}", AMOUNTS)
    np.testing.assert_array_equal(
        parse_cells(format_cells("{:,}", COUNTS, True), other=commas), COUNTS
    )
    cells, choices = format_cells("{:.3f}", COUNTS / 1000 + 1), ["1,3", *"12" * 39, "3"]
    np.testing.assert_allclose(parse_cells(cells, a=choices, b=points), COUNTS / 1000 + 1)
    addresses = [f"192.168.100.{100 + row}" for row in range(ROW_COUNT)]
    for other in choices, addresses, ["2", "1,3", "2,3", "1,2,4"] * 20:
        with pytest.raises(ValueError, match="decimals or thousands"):
            parse_cells(cells, other=other)
    with pytest.raises(ValueError, match="decimals or thousands"):
        parse_cells(["1.234.567", "1.500", *map(str, range(ROW_COUNT - 2))], other=points)


def test_saved_model_keeps_its_formats(tmp_path):
    wm.save(fit_cells(format_cells("{:,.2f}", AMOUNTS, True), AMOUNTS), tmp_path / "model.wm")
    model = wm.load(tmp_path / "model.wm")
    assert "decimal comma" in model.summary()
    assert np.ptp(predict_cells(model, ["2.500", "2500,0", 2500.0])) == 0


def test_batch_in_the_opposite_convention_warns_only_if_it_has_ambiguous_cells():
    model = fit_cells(AMOUNTS, AMOUNTS)
    assert np.ptp(predict_cells(model, ["1,5", "1.5"])) == 0
    with pytest.warns(FormatConflictWarning, match=r"'1,5'.*'1,500'"):
        predict_cells(model, ["1,5", "1,500"])
    model.preprocessor_ = model.preprocessor_.override_options({"decimal": ","})
    assert np.ptp(predict_cells(model, ["1,5", "1,500"])) == 0


def test_ambiguous_date_is_rejected_if_training_showed_no_order():
    with pytest.raises(ValueError, match=r"'value', '02/11/2024'.*day or the month"):
        predict_cells(fit_cells(TIMESTAMPS, DAYS), ["25/12/2024", "02/11/2024"])


@pytest.mark.parametrize("name", ["point", "code", "day", "duration", "vector"])
def test_unparsable_cell_in_a_single_row_is_named(name):
    with pytest.warns(UserWarning, match=r"'value'.*'2024-13-45x' cannot be parsed"):
        predict_cells(fit_cells(TRAINING_TABLE[name], AMOUNTS), ["2024-13-45x"])


def test_model_file_holds_no_unparsable_cell(tmp_path):
    wm.save(fit_cells(["secret", *map(str, AMOUNTS[1:])], AMOUNTS), tmp_path / "model.wm")
    with zipfile.ZipFile(tmp_path / "model.wm") as archive:
        assert not any(b"secret" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize("uses_dtype", [False, True])
def test_declared_categories_are_verbatim_and_never_identifiers(uses_dtype):
    for names in ["AA", "Aa", "2.10", "2.1", "NA", ""], [f"T-{n}" for n in range(ROW_COUNT)]:
        cells = pd.Series(np.resize(names, ROW_COUNT), dtype="category" if uses_dtype else object)
        model = fit_cells(cells, AMOUNTS, None if uses_dtype else "category")
        assert model.preprocessor_.schema[0].categories == sorted(names)


def test_typed_cells_match_verbatim_categories_by_value():
    model = fit_cells(["01", "02", "TRUE", "2.50"] * 20, np.arange(ROW_COUNT) % 4, "category")
    np.testing.assert_array_equal(
        predict_cells(model, [2, 2.5]), predict_cells(model, ["02", "2.50"])
    )


def test_embedding_preserves_distances_in_any_container(rng, tmp_path):
    vectors = rng.normal(size=(ROW_COUNT, 6)) * np.arange(1, 7)
    wm.save(fit_cells(list(vectors), vectors[:, -1]), tmp_path / "model.wm")
    model = wm.load(tmp_path / "model.wm")
    for cells in list(vectors), vectors.tolist(), list(map(str, vectors.tolist())):
        features = model.preprocessor_.transform(Table(pd.DataFrame({"value": cells})))
        assert np.ptp(np.diff(features, axis=0) / np.diff(vectors, axis=0)) < 1e-9
    assert model.held_out_score_ > 0.95
    with pytest.raises(TypeError, match=r"'value'.*one length"):
        fit_cells([[1.0], [1.0, 2.0]] * 40, AMOUNTS)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("numbr", "type must be one of"),
        ({"decimals": ","}, "the options are"),
        ({"type": "date", "unit": "k"}, "applies only to number"),
        ({"type": "duration", "format": "%S"}, "format must be one of"),
    ],
)
def test_invalid_declaration_is_rejected(declaration, message):
    with pytest.raises(ValueError, match=message):
        infer_schema(Table(TRAINING_TABLE), {"point": declaration}, True)
