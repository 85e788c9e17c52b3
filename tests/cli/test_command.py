import base64
import io
import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from reference import make_blobs, make_wave
from sklearn.datasets import dump_svmlight_file

import widemargin
from widemargin.cli.main import KernelChoice
from widemargin.cli.targets import infer_task as infer_typed_task
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES
from widemargin.engine.models.expansion import KernelModel
from widemargin.tables.column_types import NumberColumn

PENGUINS = Path(__file__).parents[2] / "examples" / "penguins.csv"


def test_train_predict_evaluate_and_inspect_agree(run_cli):
    Path("penguins.csv").write_bytes(PENGUINS.read_bytes())
    code, out, _ = run_cli("train penguins.csv --target SPECIES -o model.wm")
    assert code == 0
    assert all(
        word in out for word in ("classification", "one-hot", "baseline", "true \\ predicted")
    )

    _, out, err = run_cli("predict model.wm penguins.csv --probability --scores")
    table, y_true = pd.read_csv(io.StringIO(out)), pd.read_csv(PENGUINS)["species"]
    assert len(table) == 344 and (table["prediction"] == y_true).mean() > 0.98
    np.testing.assert_allclose(table.filter(like="probability_").sum(axis=1), 1)
    assert "score_Gentoo" in table and err.startswith("accuracy")

    result = json.loads(run_cli("evaluate model.wm penguins.csv --json")[1])
    assert result["scores"]["accuracy"] == pytest.approx((table["prediction"] == y_true).mean())
    assert np.sum(result["confusion"]) == 344
    assert json.loads(run_cli("inspect model.wm --json")[1])["classes"] == sorted(set(y_true))
    assert "model features" in run_cli("inspect model.wm")[1]
    assert "prediction" in json.loads(
        run_cli("predict model.wm penguins.csv --json")[1].splitlines()[0]
    )


def test_fixed_parameters_match_plain_svc_on_all_rows(run_cli):
    X, y = make_blobs(200)
    dump_svmlight_file(X * [9, 1, 1, 1], 2 * y - 1, "train", zero_based=False)
    assert run_cli("train train --no-scale -C 2 --gamma 0.1 -o model.wm")[0] == 0
    expected = (
        widemargin.SVC(C=2, gamma=0.1).fit(X * [9, 1, 1, 1], 2 * y - 1).predict(X * [9, 1, 1, 1])
    )
    assert run_cli("predict model.wm train -o out.csv")[1].startswith("accuracy")
    np.testing.assert_array_equal(pd.read_csv("out.csv")["prediction"], expected)
    for export_format in "onnx", "libsvm":
        assert run_cli(f"export model.wm --format {export_format} -o exported")[0] == 0
    assert widemargin.from_libsvm("exported").gamma == 0.1


def test_train_infers_regression_and_counts_rows_without_target(run_cli):
    X, y = make_wave(200)
    pd.DataFrame(X, columns=list("abc")).assign(y=np.where(np.arange(200) < 7, np.nan, y)).to_csv(
        "t.csv", index=False
    )
    report = json.loads(run_cli("train t.csv --target y -o model.wm --json")[1])
    assert (report["task"], report["rows"], report["rows_without_target"]) == ("regression", 193, 7)
    assert len(run_cli("predict model.wm t.csv")[1].splitlines()) == 201
    assert "no target: 7" in run_cli("evaluate model.wm t.csv")[1]
    assert "share flagged" in run_cli("train t.csv --task outliers --nu 0.1 -o model.wm")[1]
    assert "share flagged" in run_cli("evaluate model.wm t.csv")[1]


def test_predict_keeps_text_labels_and_escapes_formulas(run_cli):
    Path("t.csv").write_text(
        "x,y\n" + "".join(f"{n},{'=A1' if n < 15 else '007'}\n" for n in range(30))
    )
    run_cli("train t.csv --target y -o model.wm")
    assert set(run_cli("predict model.wm t.csv")[1].split()) == {"prediction", "'=A1", "007"}


def write_labeled_csv(*labels, name="t.csv"):
    """Write ten rows per label, in a separate range of x for each label."""
    rows = (f"{10 * index + n / 10},{y}\n" for index, y in enumerate(labels) for n in range(10))
    Path(name).write_text("x,y\n" + "".join(rows))


FAST_OPTIONS = "-o model.wm --kernel linear -C 10"


@pytest.mark.parametrize(
    ("labels", "options", "classes", "n_rows"),
    [
        (["-", "+"], "", ["+", "-"], 20),
        (["NA", "EU"], "", ["EU", "NA"], 20),
        (["EU", "NA", "AS"], "--literal-labels", ["AS", "EU", "NA"], 30),
        (["EU", "NA", "AS"], "--no-literal-labels", ["AS", "EU"], 20),
        (["male"] * 5 + ["female"] * 5 + ["NA"], "", ["female", "male"], 100),
        (["0", "1", "?", ""], "", [0, 1], 20),
        (["480p", "720p", "1080p"], "", ["1080p", "480p", "720p"], 30),
        (['"0,0"', '"1,0"'], "", [0, 1], 20),
        (["1/2/2024", "2/1/2024"], "", ["1/2/2024", "2/1/2024"], 20),
        (["No", "no", "no", "no.", "Yes"], "", ["Yes", "no"], 50),
        (["No", "no", "Yes"], "--literal-labels", ["No", "Yes", "no"], 30),
        (["AA", "Aa", "aa"], "", ["AA", "Aa", "aa"], 30),
        (list("BKNPQRbknpqr"), "", list("BKNPQRbknpqr"), 120),
    ],
)
def test_train_separates_class_labels_from_missing_labels(
    run_cli, labels, options, classes, n_rows
):
    write_labeled_csv(*labels)
    assert f"on {n_rows} rows" in run_cli(f"train t.csv --target y {FAST_OPTIONS} {options}")[1]
    assert widemargin.load("model.wm").classes_.tolist() == classes
    result = json.loads(run_cli("evaluate model.wm t.csv --json")[1])
    assert (result["rows"], result["scores"]["accuracy"]) == (n_rows, 1)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["EU", "NA", "AS"], "'NA' in 10 rows"), (["a", "b", "a|b"], "multi-label, as in 'a|b'")],
)
def test_train_rejects_ambiguous_labels(run_cli, labels, message):
    write_labeled_csv(*labels)
    assert message in run_cli(f"train t.csv --target y {FAST_OPTIONS}")[0]


def test_predict_and_evaluate_report_unknown_labels(run_cli):
    write_labeled_csv("no", "yes")
    run_cli(f"train t.csv --target y {FAST_OPTIONS}")
    write_labeled_csv("nein", "ja")
    assert "lacks: 'nein', 'ja'" in run_cli("evaluate model.wm t.csv")[0]
    with pytest.warns(UserWarning, match="nein"):
        assert "accuracy" not in run_cli("predict model.wm t.csv")[2]
    write_labeled_csv("NO", "yes", "maybe")
    with pytest.warns(UserWarning, match="10 rows .* 'maybe'"):
        assert "0.66667" in run_cli("evaluate model.wm t.csv")[1]


def infer_task(X, y, name):
    return infer_typed_task(X.astype(str), pd.Series(y), name, NumberColumn(0))


def test_infer_task_distinguishes_counts_from_numbered_classes(rng):
    X = pd.DataFrame(rng.normal(size=(600, 5)))
    visits = rng.poisson(np.exp(0.3 + 0.6 * X[0]))
    assert infer_task(X, visits, "visits") == "regression"
    assert infer_task(X * 0, visits, "visits") == "regression"
    assert infer_task(X, visits, "class") == "classification"
    for labels in rng.integers(10, size=600), rng.geometric(0.4, 600).clip(1, 8):
        assert infer_task(X + rng.normal(size=(10, 5))[labels], labels, "y") == "classification"


def test_predict_reuses_no_header_option_from_training(run_cli):
    rows = [(int(n >= 15), n / 3, 7) for n in range(30)]
    pd.DataFrame(rows).to_csv("t.csv", header=False, index=False)
    pd.DataFrame(rows)[[1, 2]].to_csv("new.csv", header=False, index=False)
    assert "on 30 rows" in run_cli(f"train t.csv --no-header --target 1 {FAST_OPTIONS}")[1]
    for name in "t.csv", "new.csv":
        assert run_cli(f"predict model.wm {name}")[1].split()[1:] == [str(y) for y, _, _ in rows]


@pytest.mark.parametrize("first_index", [0, 1])
def test_libsvm_features_keep_file_indices(run_cli, first_index):
    Path("t").write_text(
        "".join(f"{int(n > 9)} {first_index}:7 {first_index + 1}:{n}\n" for n in range(20))
    )
    columns = json.loads(run_cli(f"train t {FAST_OPTIONS} --json")[1])["columns"]
    assert columns[0] == [str(first_index), "dropped: constant"]
    Path("new").write_text(f"{first_index + 1}:1\n{first_index + 1}:18\n")
    assert run_cli("predict model.wm new")[1].split()[1:] == ["0", "1"]


def test_model_saved_from_python_matches_columns_by_name(run_cli):
    frame = pd.DataFrame(make_blobs(50)[0], columns=list("abcd"))
    model = widemargin.SVC().fit(frame, make_blobs(50)[1])
    widemargin.save(model, "model.wm")
    frame[list("dcba")].assign(e="x").to_csv("t.csv", index=False)
    assert (
        run_cli("predict model.wm t.csv")[1].split()[1:]
        == model.predict(frame).astype(str).tolist()
    )


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train nowhere.csv --target y -o m", "nowhere.csv: No such file"),
        ("train t.csv -o m", "--target. The columns are: x, y"),
        ("train t.csv --target z -o m", "has no column 'z'"),
        ("train t.csv --target y -o t.csv", "would be overwritten"),
        ("train t.csv --target y -o no/m", "directory no does not exist"),
        ("train t.csv --target y -C -1 -o m", "'C' parameter"),
        ("train t.csv --target y --epsilon 1 -o m", "--epsilon has no meaning"),
        (
            "train t.csv --target y --task regression -o m",
            "'y' holds no numbers",
        ),
        ("predict t.csv t.csv", "not a widemargin model"),
    ],
)
def test_invalid_input_reports_error_and_modifies_no_files(run_cli, command_line, message):
    Path("t.csv").write_text(content := "x,y\n1,a\n2,b\n")
    assert message in run_cli(command_line)[0]
    assert Path("t.csv").read_text() == content and not Path("m").exists()


@pytest.mark.parametrize(
    "options", ["--target species", "--target body_mass_g -C 1", "--task outliers"]
)
def test_report_is_self_contained_and_escapes_names(run_cli, options):
    table = pd.read_csv(PENGUINS).rename(columns={"bill_depth_mm": "<script>$x_$</script>"})
    table.replace("Adelie", "<img src=x>").to_csv("a&b.csv", index=False)
    assert run_cli(f"train a&b.csv {options} -o model.wm --report page.html")[0] == 0
    page = Path("page.html").read_text("utf-8")
    assert "&lt;script&gt;" in page and "a&amp;b.csv" in page
    assert "<script" not in page and "<img src=x" not in page and "://" not in page
    figures = re.findall(r'src="data:image/svg\+xml;base64,(.*?)"', page)
    figure_texts = [
        "".join(ElementTree.fromstring(base64.b64decode(p)).itertext()) for p in figures
    ]
    assert ("flagged" if "outliers" in options else "support vector") in " ".join(figure_texts)
    assert ("Rows left out for having no target: 2" in page) == ("body_mass_g" in options)


def test_report_overwrites_neither_data_nor_model(run_cli):
    Path("penguins.csv").write_bytes(PENGUINS.read_bytes())
    for page, cause in ("penguins.csv", "also an input"), ("./model.wm", "the same file"):
        assert (
            cause in run_cli(f"train penguins.csv --target species -o model.wm --report {page}")[0]
        )
    assert Path("penguins.csv").read_bytes() == PENGUINS.read_bytes()


def test_missing_extra_error_gives_install_command(run_cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "starlette", None)
    assert 'pip install ".[explore]"' in run_cli("explore")[0]


@pytest.fixture
def loans(run_cli, rng):
    x, family_ids = rng.normal(size=240), np.arange(240) // 2
    table = pd.DataFrame(
        {
            "ref": [f"{n:04d}" for n in range(240)],
            "family": 10**17 + family_ids,
            "day": (pd.Timestamp("2020-01-01") + pd.to_timedelta(family_ids, "D")).strftime(
                "%d %b %Y"
            ),
            "zone": rng.integers(1, 4, 240),
            "x": x,
            "amount": np.exp(x + rng.normal(size=240) / 5),
            "late": np.where(x + rng.normal(size=240) > 1.3, "yes", "no"),
        }
    )
    table.to_csv("loans.csv", index=False)
    return table


def test_split_column_and_threshold_options_take_effect(run_cli, loans):
    options = "--group family --time day --drop amount --category zone --scoring f1 --kernel linear"
    report = json.loads(run_cli(f"train loans.csv --target late -o model.wm {options} --json")[1])
    notes, remarks = dict(report["columns"]), " ".join(report["remarks"])
    assert (
        "dropped" in notes["family"]
        and "as asked" in notes["amount"]
        and "3 categ" in notes["zone"]
    )
    assert "120 groups" in remarks and "latest rows" in remarks and "best f1" in remarks
    model = widemargin.load("model.wm")
    assert (model.time, model.scoring, model.columns["zone"]) == ("day", "f1", "category")

    def predict_table(options):
        text = run_cli(f"predict model.wm loans.csv --probability {options}")[1]
        return pd.read_csv(io.StringIO(text), dtype={"ref": str})

    output = predict_table("--keep ref --keep family --keep late")
    pd.testing.assert_frame_equal(
        output[["ref", "family", "late"]], loans[["ref", "family", "late"]]
    )
    assert (output.prediction == model.predict(loans)).all()
    thresholded = predict_table("--threshold 0.7")
    assert ((thresholded.prediction == "yes") == (thresholded.probability_yes >= 0.7)).all()
    printed = run_cli("evaluate model.wm loans.csv")[1]
    assert all(word in printed for word in ("+-", "AUC", "log loss", "precision", "recall"))
    assert "no column 'nope'" in run_cli("predict model.wm loans.csv --keep nope")[0]
    assert "has intervals" in run_cli("predict model.wm loans.csv --interval")[0]
    assert "both --drop and --text" in run_cli("train loans.csv -o m --drop x --text x")[0]


def test_predicted_intervals_have_requested_coverage(run_cli, loans):
    run_cli("train loans.csv --target amount --kernel linear -o model.wm")
    for options, coverage in ("--interval", 0.9), ("--coverage 0.5", 0.5):
        intervals = pd.read_csv(io.StringIO(run_cli(f"predict model.wm loans.csv {options}")[1]))
        assert loans.amount.between(intervals.lower, intervals.upper).mean() == pytest.approx(
            coverage, abs=0.07
        )
    assert "MAE" in run_cli("evaluate model.wm loans.csv")[1]


@pytest.mark.parametrize("labels", [(0, 1), (1, -1), ("fine", "broken")])
def test_outliers_are_scored_against_known_labels(run_cli, rng, labels):
    is_outlier = np.arange(200) % 25 == 0
    table = pd.DataFrame(rng.normal(size=(200, 3)) + 6 * is_outlier[:, None]).add_prefix("x")
    table.to_csv("plain.csv", index=False)
    table.assign(truth=np.array(labels)[is_outlier * 1]).to_csv("labelled.csv", index=False)
    run_cli("train plain.csv --task outliers -o model.wm")
    result = json.loads(run_cli("evaluate model.wm labelled.csv --target truth --json")[1])
    assert result["scores"]["AUC"] == result["by_class"][1]["recall"] == 1
    assert result["normal_label"] == str(labels[0])
    assert "no 'truth' column" in run_cli("evaluate model.wm plain.csv --target truth")[0]


def test_explain_lists_top_contributions_per_row(run_cli):
    table = pd.read_csv(PENGUINS).rename(columns={"island": "=island"})
    table.to_csv("data.csv", index=False)
    model = widemargin.AutoSVC(C=1.0).fit(X := table.drop(columns="species"), table["species"])
    widemargin.save(model, "model.wm")
    rows, expected = [0, 3, 199, 200], widemargin.explain(model, X.iloc[[0, 3, 199, 200]])
    command_line = "explain model.wm data.csv --rows 200-201,1 --rows 4 --top 2 --keep species"
    records = list(map(json.loads, run_cli(command_line + " --json")[1].splitlines()))
    assert [record["row"] - 1 for record in records] == rows
    assert [record["prediction"] for record in records] == list(model.predict(X)[rows])
    for record, (row, contributions) in zip(records, expected.to_frame().iterrows(), strict=True):
        top_contributions = {entry["column"]: entry["contribution"] for entry in record["columns"]}
        assert top_contributions == pytest.approx(
            contributions[contributions.abs().nlargest(2).index].to_dict()
        )
        assert record["baseline"] + sum(top_contributions.values()) + record[
            "others"
        ] == pytest.approx(record["score"])
        cell = X.loc[row, record["columns"][0]["column"]]
        assert record["columns"][0]["value"] == (None if pd.isna(cell) else cell)
    assert run_cli(command_line + " --top 99 -o explanations.csv")[0] == 0
    written = Path("explanations.csv").read_text()
    assert "'=island" in written and len(pd.read_csv("explanations.csv")) == 4
    assert "Row 1, species Adelie: Adelie rather than " in run_cli(command_line)[1]
    assert "has 344" in run_cli(command_line + " --rows 345 -o explanations.csv")[0]
    assert Path("explanations.csv").read_text() == written
    assert [
        run_cli(f"{command_line} --rows {invalid_range}")[0] for invalid_range in ("0", "5-3", "x")
    ] == [2] * 3


@pytest.mark.parametrize("name", ["SVC", "LinearSVC", "SVR", "OneClassSVM"])
def test_explain_scores_predicted_class_on_libsvm_file(run_cli, name):
    X, y = make_blobs(40)
    dump_svmlight_file(X, y, "data", zero_based=False)
    widemargin.save(model := getattr(widemargin, name)().fit(X, y), "model.wm")
    table = pd.read_csv(io.StringIO(run_cli("explain model.wm data --csv")[1]))
    scores = getattr(model, "decision_function", model.predict)(X)
    np.testing.assert_allclose(table["score"], abs(scores) if "SVC" in name else scores, atol=1e-9)
    np.testing.assert_allclose(table["prediction"], model.predict(X), atol=1e-9)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("name", ["SVC", "LinearSVC", "AutoSVC"])
def test_probabilities_and_scores_share_one_kernel_evaluation(
    run_cli, monkeypatch, name, n_classes
):
    (X, y), calls = make_blobs(80, 3, n_classes), []
    dump_svmlight_file(X, y, "data", zero_based=False)
    widemargin.save(model := getattr(widemargin, name)(C=1.0, probability=True).fit(X, y), "m.wm")
    probabilities = model.predict_proba(X)
    scores = model.decision_function(X)
    labels = model.predict(X)
    original_method = KernelModel._compute_batch_values
    monkeypatch.setattr(
        KernelModel,
        "_compute_batch_values",
        lambda *args: calls.append(1) or original_method(*args),
    )
    table = pd.read_csv(io.StringIO(run_cli("predict m.wm data --probability --scores")[1]))
    np.testing.assert_array_equal(table["prediction"], labels)
    np.testing.assert_allclose(table.filter(like="probability"), probabilities, atol=1e-9)
    np.testing.assert_allclose(table.filter(like="score").squeeze(), scores, atol=1e-9)
    assert len(calls) <= 1


def test_compile_rejects_unknown_cpu_and_invalid_cache_directory(run_cli, monkeypatch):
    assert "knows no processor 'pentium99'" in run_cli("compile --cpu pentium99")[0]
    monkeypatch.setattr("numba.config.CACHE_DIR", str(PENGUINS))
    assert "Set NUMBA_CACHE_DIR" in run_cli("compile")[0]


def test_kernel_choices_include_every_built_in_kernel():
    assert {*KernelChoice} == {"auto", *BUILTIN_KERNEL_NAMES}
