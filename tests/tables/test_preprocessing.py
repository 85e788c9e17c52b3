import numpy as np
import pandas as pd
import pytest
from reference import to_dense
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from widemargin.tables import cells
from widemargin.tables.drift_detection import DriftReport
from widemargin.tables.preprocessor_fitting import fit_preprocessor
from widemargin.tables.schema import infer_schema
from widemargin.tables.table import Table

N_ROWS = 120


def fit_table(**columns):
    frame = pd.DataFrame(columns)
    table = Table(frame)
    preprocessor, _ = fit_preprocessor(table, infer_schema(table, None, True), scale=True)
    notes = {note.name: note.format_text() for note in preprocessor.notes}
    return preprocessor, notes, preprocessor.transform(Table(frame))


def test_notes_describe_each_kind_of_column(rng):
    words = np.array(["red", "green", "blue", "fast", "slow", "old", "new", "big"])
    _, notes, features = fit_table(
        size=np.where(np.arange(N_ROWS) < 5, np.nan, rng.normal(size=N_ROWS)),
        income=rng.lognormal(0, 2, N_ROWS),
        colour=rng.choice(["red", "blue", None], N_ROWS),
        code=pd.Categorical(rng.integers(0, 3, N_ROWS)),
        day=pd.date_range("2020-01-01", periods=N_ROWS, freq="5D"),
        review=[" ".join(rng.choice(words, 6)) for _ in range(N_ROWS)],
        ticket=[f"T-{n}" for n in range(N_ROWS)],
        same=1,
        nothing=None,
    )
    expected = {
        "size": "number, standardised; 5 missing",
        "income": "number, long tail",
        "colour": "2 categories",
        "code": "3 categories",
        "day": "date, as elapsed time and time of year, week",
        "review": "free text",
        "ticket": "dropped: looks like an identifier",
        "same": "dropped: constant",
        "nothing": "dropped: empty",
    }
    assert {name: note[: len(expected[name])] for name, note in notes.items()} == expected
    assert sparse.issparse(features) and np.isfinite(features.data).all()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 1.5 ", 1.5),
        ("1,234.5", 1234.5),
        ("$12", 12),
        ("(3)", -3),
        ("50%", 0.5),
        ("\u22122", -2),
        ("\u20132", -2),
        ("1,23,456", 123_456),
        ("15.-", 15),
        ("$15-", -15),
        (" $-   ", 0),
        ("\u2013", None),
        ("TRUE", 1),
        ("1,5", None),
        ("1_0", None),
        ("x", None),
    ],
)
def test_formatted_numbers_are_parsed(text, expected):
    assert cells.parse_cell_number(text) == expected


def test_column_with_a_few_unparsable_cells_stays_numeric(rng):
    column = [*map(str, rng.normal(size=N_ROWS - 2)), "N/A", "about 3"]
    preprocessor, notes, _ = fit_table(x=column)
    assert notes["x"].startswith("number") and "(1 of them text)" in notes["x"]
    table, drift = Table(pd.DataFrame({"x": ["lots"]})), DriftReport()
    assert preprocessor.transform(table, drift)[0, 1] == 1
    assert (
        "'x' should hold a number; 'lots'"
        in drift.format_warnings(table, preprocessor.training_anomaly_fractions)[0]
    )


def test_unit_suffix_is_stripped_and_mixed_units_are_rejected(rng):
    values = rng.normal(40, 5, N_ROWS).round(1)
    _, notes, features = fit_table(bill=[f"{value} mm" for value in values])
    assert notes["bill"].startswith("number in mm")
    np.testing.assert_allclose(features, fit_table(bill=values)[2])
    with pytest.raises(ValueError, match=r"'bill' mixes the units \['cm', 'mm'\]"):
        fit_table(bill=[f"{value} {'mm' if value > 40 else 'cm'}" for value in values])


def test_house_numbers_with_letters_are_not_mixed_units():
    suffixes = ["", "", "", "a", "b"]
    _, notes, _ = fit_table(house=[f"{row}{suffixes[row % 5]}" for row in range(N_ROWS)])
    assert notes["house"].startswith("number, ")


def test_category_spellings_match_and_unknown_categories_encode_as_zeros():
    preprocessor, _, _ = fit_table(kind=["a", "b", "c", "7"] * 30)
    features = preprocessor.transform(Table(pd.DataFrame({"KIND ": [" A", 7.0, "z", None]})))
    assert features.tolist() == [[0, 1, 0, 0], [1, 0, 0, 0], [0] * 4, [0] * 4]


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y"]
)
def test_date_formats_give_the_same_features(date_format):
    days = pd.date_range("2020-01-01", periods=N_ROWS, freq="5D")
    np.testing.assert_allclose(
        fit_table(day=days.strftime(date_format))[2], fit_table(day=days)[2], atol=1e-9
    )


def test_single_row_transform_matches_batch_transform(rng):
    columns = {
        "wait": pd.to_timedelta(rng.integers(1, 999, N_ROWS), unit="min"),
        "when": pd.date_range("2020-01-01", periods=N_ROWS, freq="77h", tz="Asia/Tokyo"),
        "count": pd.array([None, *rng.integers(0, 9, N_ROWS - 1)], "Int64"),
        "flag": rng.random(N_ROWS) < 0.5,
        "code": pd.Categorical(rng.integers(0, 3, N_ROWS)),
    }
    preprocessor, _, features = fit_table(**columns)
    for row in 0, 5:
        single = preprocessor.transform(Table(pd.DataFrame(columns)[row : row + 1]))
        np.testing.assert_allclose(single[0], features[row], atol=1e-9)


def test_ambiguous_dates_are_rejected():
    with pytest.raises(ValueError, match=r"'day'.*day or the month"):
        fit_table(day=["01/02/2024", "03/04/2024", "05/06/2024"])


def test_text_features_match_tfidf_vectorizer(rng):
    texts = [" ".join(rng.choice(["aa", "bb", "cc", "dd", "ee", "ff"], 9)) for _ in range(N_ROWS)]
    expected = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2)).fit_transform(texts)
    np.testing.assert_allclose(to_dense(fit_table(note=texts)[2]), to_dense(expected))


def test_invalid_table_error_names_the_column():
    with pytest.raises(ValueError, match="'x' holds infinity"):
        fit_table(x=[1, 2, np.inf])
    with pytest.raises(ValueError, match="'x' dropped: constant"):
        fit_table(x=[1, 1, 1])
    with pytest.raises(ValueError, match=r"are missing: \['x'\]"):
        fit_table(x=[1, 2, 3])[0].transform(Table(pd.DataFrame({"y": [1]})))
