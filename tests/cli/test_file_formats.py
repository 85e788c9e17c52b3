"""A table gives the same model and predictions in every file format, and in Python."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import widemargin

ROW_COUNT = 60
TRAIN_OPTIONS = "-o model.wm --kernel linear -C 10"


def make_table(seed):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "mass": rng.uniform(-5, 3000, ROW_COUNT).round(rng.integers(1, 4)),
            "area": rng.integers(300, 9000, ROW_COUNT),
            "day": pd.Timestamp("2023-01-01")
            + pd.to_timedelta(rng.integers(0, 700, ROW_COUNT), "D"),
            "site": rng.choice(["north", "süd, west", 'the "old" mill'], ROW_COUNT),
            "is_new": rng.random(ROW_COUNT) < 0.5,
        }
    )
    price = table["mass"] + table["area"] + table["day"].dt.day_of_year
    price += 900 * (table["site"] == "north")
    table.loc[rng.integers(0, ROW_COUNT, 3), "mass"] = np.nan
    return table.assign(price=(price + 500 * table["is_new"]).round(2))


def format_locale(table, grouping, decimal, date_format):
    marks = str.maketrans({",": grouping, ".": decimal})
    texts = {
        name: table[name].map(lambda value: f"{value:,}".translate(marks), na_action="ignore")
        for name in table.select_dtypes("number")
    }
    return table.assign(**texts, day=table["day"].dt.strftime(date_format))


def make_csv_writer(separator, *locale):
    return lambda table, path: format_locale(table, *locale).to_csv(
        path, sep=separator, index=False
    )


def write_arff(table, path):
    types = {"day": "date yyMMdd", "site": "string", "is_new": "string"}
    header = [f"@attribute {name} {types.get(name, 'numeric')}" for name in table]
    cells = table.assign(day=table["day"].dt.strftime("%y%m%d"), site=table["site"].map(repr))
    rows = [",".join(map(str, row)).replace("nan", "?") for row in cells.to_numpy(object)]
    Path(path).write_text("\n".join(["@relation r", *header, "@data", *rows]), "utf-8")


WRITERS = {
    "plain.csv": lambda table, path: table.to_csv(path, index=False),
    "quoted.csv.gz": lambda table, path: table.to_csv(path, index=False, quoting=csv.QUOTE_ALL),
    "american.csv": make_csv_writer(",", ",", ".", "%m/%d/%Y"),
    "german.csv": make_csv_writer(";", ".", ",", "%d.%m.%Y"),
    "french.tsv": make_csv_writer("\t", "\N{NARROW NO-BREAK SPACE}", ",", "%d/%m/%Y"),
    "swiss.csv": make_csv_writer(";", "'", ".", "%d %b %Y"),
    "table.parquet": lambda table, path: table.to_parquet(path),
    "indexed.parquet": lambda table, path: table.set_index("is_new").to_parquet(path),
    "table.feather": lambda table, path: table.to_feather(path),
    "table.xlsx": lambda table, path: table.to_excel(path, index=False, startrow=2),
    "table.jsonl": lambda table, path: table.to_json(
        path, orient="records", lines=True, date_format="iso"
    ),
    "table.arff": write_arff,
}


def read_output(result):
    assert result[0] == 0, result[0]
    return pd.read_csv(io.StringIO(result[1]), dtype=str, na_filter=False, skip_blank_lines=False)


def predict_numbers(run_cli, arguments):
    return (
        read_output(run_cli(f"predict model.wm {arguments}"))["prediction"].astype(float).to_numpy()
    )


@pytest.mark.parametrize(("seed", "name"), list(enumerate(WRITERS)))
def test_every_format_and_locale_gives_the_python_model(run_cli, seed, name):
    table = make_table(seed)
    X = table.drop(columns="price")
    expected = widemargin.AutoSVR(kernel="linear", C=10).fit(X, table["price"]).predict(X)
    WRITERS[name](table, name)
    assert run_cli(f"train {name} --target price {TRAIN_OPTIONS}")[0] == 0
    assert predict_numbers(run_cli, name) == pytest.approx(expected)
    assert json.loads(run_cli(f"evaluate model.wm {name} --json")[1])["scores"]["R2"] > 0.95
    assert widemargin.load("model.wm").predict(X) == pytest.approx(expected)
    for row in range(3):
        WRITERS[name](X[row : row + 1], name)
        assert predict_numbers(run_cli, name) == pytest.approx(expected[row : row + 1])


@pytest.mark.filterwarnings("ignore:Rows whose cells are all empty")
@pytest.mark.parametrize("name", ["plain.csv", "table.parquet", "table.jsonl"])
@pytest.mark.parametrize("estimator", [widemargin.SVR, widemargin.AutoSVR])
def test_predict_writes_each_row_once_with_its_kept_cell(run_cli, rng, name, estimator):
    table = pd.DataFrame(rng.normal(size=(ROW_COUNT, 2)), columns=["a", "b"])
    widemargin.save(estimator(kernel="linear", C=1).fit(table, table["a"]), "model.wm")
    cells = ["007", "1.10", "NA", " a ", "-1,5", 'say "a"', "a\n\nb", "a\r\nb", "#1", "a;b", "é"]
    table["note"] = rng.choice(cells, ROW_COUNT)
    table.iloc[[0, 7, -1]] = np.nan
    WRITERS[name](table, name)
    output = read_output(run_cli(f"predict model.wm {name} --keep note"))
    assert output["note"].tolist() == table["note"].fillna("").tolist()
    is_present = table["a"].notna()
    expected = widemargin.load("model.wm").predict(table.loc[is_present, ["a", "b"]])
    assert output["prediction"][is_present].astype(float).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["plain.csv", "german.csv", "swiss.csv", "table.xlsx"])
def test_plain_estimator_reads_numbers_in_any_locale(run_cli, name):
    table = make_table(0).dropna()
    X = table[["mass", "area", "is_new"]]
    widemargin.save(model := widemargin.SVR().fit(X, table["price"]), "model.wm")
    WRITERS[name](table, name)
    assert predict_numbers(run_cli, name) == pytest.approx(model.predict(X))
    WRITERS[name](table.assign(area="many"), name)
    assert "'area' holds " in run_cli(f"predict model.wm {name}")[0]


def write_column(name, cells, targets, separator=";"):
    pd.DataFrame({name: cells, "y": targets}).to_csv("t.csv", sep=separator, index=False)


COUNTS = np.random.default_rng(0).permutation(np.arange(300, 3300, 50))
DAYS = np.arange(ROW_COUNT) % 12 + 1


@pytest.mark.parametrize(
    ("cells", "targets", "option"),
    [
        ([f"{n:,}".replace(",", ".") for n in COUNTS], COUNTS, "--decimal ,"),
        ([f"{n / 1000}k" if n > 999 else n for n in COUNTS], COUNTS, "--unit x=k:1000"),
        ([f"{day}/{day % 2 + 1}/2024" for day in DAYS], DAYS + DAYS % 2 * 31.5, "--day-first"),
        (
            [f"{day}/{day % 2 + 1}/2024" for day in DAYS],
            DAYS + DAYS % 2 * 31.5,
            "--date-format x=%d/%m/%Y",
        ),
    ],
    ids=["decimal", "unit", "day first", "date format"],
)
def test_option_settles_an_ambiguous_column(run_cli, cells, targets, option):
    write_column("x", cells, targets)
    command_line = f"train t.csv --target y --task regression {TRAIN_OPTIONS}"
    assert "'x'" in run_cli(command_line)[0]
    assert run_cli(f"{command_line} {option}")[0] == 0
    assert predict_numbers(run_cli, "t.csv") == pytest.approx(targets, abs=np.ptp(targets) / 20)


def test_predict_rejects_an_ambiguous_file_in_another_locale(run_cli):
    write_column("x", COUNTS + 0.5, COUNTS)
    run_cli(f"train t.csv --target y {TRAIN_OPTIONS}")
    write_column("x", ["1.500", "700,5"], [1500, 700])
    assert "--decimal" in run_cli("predict model.wm t.csv")[0]
    assert predict_numbers(run_cli, "t.csv --decimal ,") == pytest.approx([1500, 700], abs=150)


@pytest.mark.parametrize(
    ("target_format", "factor"), [("{},5 kW", 1), ("0:{:02}:00", 60), ("PT{}H", 3600)]
)
def test_target_with_a_unit_or_a_duration_is_a_regression(run_cli, target_format, factor):
    write_column("x", DAYS, [target_format.format(day) for day in DAYS])
    assert "regression" in run_cli(f"train t.csv --target y {TRAIN_OPTIONS}")[1]
    assert predict_numbers(run_cli, "t.csv") / factor == pytest.approx(DAYS, abs=1)
    result = json.loads(run_cli("evaluate model.wm t.csv --json")[1])
    assert result["rows"] == ROW_COUNT and result["scores"]["R2"] > 0.95


@pytest.mark.parametrize("arguments", ["t.parquet", "t.csv --category y"])
@pytest.mark.parametrize("labels", [["2.1", "2.10", "2"], ["AA", "Aa", "NA"]], ids=str)
def test_declared_labels_are_verbatim(run_cli, labels, arguments):
    table = pd.DataFrame({"x": DAYS % 3, "y": pd.Categorical.from_codes(DAYS % 3, labels)})
    table.to_parquet("t.parquet")
    table.to_csv("t.csv", index=False)
    run_cli(f"train {arguments} --target y {TRAIN_OPTIONS}")
    assert (
        read_output(run_cli("predict model.wm t.csv"))["prediction"].tolist() == table["y"].tolist()
    )
    confusion = json.loads(run_cli("evaluate model.wm t.csv --json")[1])["confusion"]
    assert confusion == (20 * np.eye(3)).tolist()


@pytest.mark.parametrize(("above", "below"), [([], [390]), ([390], []), ([], [390, 6.5])])
def test_row_of_totals_is_rejected(run_cli, above, below):
    write_column("x", 1, [*above, *DAYS, *below])
    assert "is a total" in run_cli(f"train t.csv --target y {TRAIN_OPTIONS}")[0]


def test_arff_weights_apply_to_the_fit(run_cli):
    rows = [f"{n % 10}, {n % 10 + 50 * (n < 40)}, {{{int(n >= 40)}}}" for n in range(ROW_COUNT)]
    Path("t.arff").write_text("\n".join(["@attribute x real", "@attribute y real", "@data", *rows]))
    run_cli(f"train t.arff --target y --task regression {TRAIN_OPTIONS}")
    assert predict_numbers(run_cli, "t.arff")[:10] == pytest.approx(range(10), abs=1)


def test_inspect_shows_the_schema(run_cli):
    WRITERS["german.csv"](make_table(0), "t.csv")
    run_cli(f"train t.csv --target price {TRAIN_OPTIONS}")
    assert "decimal comma" in run_cli("inspect model.wm")[1]
    schema = json.loads(run_cli("inspect model.wm --json")[1])["schema"]
    assert schema["mass"]["decimal"] == "," and schema["day"]["type"] == "date"
