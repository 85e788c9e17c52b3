import base64
import html
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from scipy import sparse

import widemargin as wm
from widemargin.cli.input_summary import InputSummary
from widemargin.cli.report import write_report
from widemargin.tables.table import Table

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.fixture
def render_report(tmp_path, monkeypatch):
    monkeypatch.setattr("widemargin.plot.boundaries.MAX_GRID_WORK", 1)

    def render_report(model, X, y=None, *arguments):
        write_report(tmp_path / "page.html", model, X, y, "file.csv", "y", *arguments)
        return (tmp_path / "page.html").read_text("utf-8")

    return render_report


def parse_table(page, title):
    """Return the cell texts of the table under the heading `title`, without its header row."""
    table = page.partition(f">{title}</h")[2].partition("</table>")[0]
    rows = [re.findall("<td.*?>(.*?)</td>", row, re.DOTALL) for row in table.split("<tr>")[2:]]
    return [
        [" ".join(html.unescape(re.sub("<.*?>", "", cell)).split()) for cell in row] for row in rows
    ]


def test_outlier_report_lists_worst_rows_and_responsible_columns(render_report, rng):
    X = pd.DataFrame(rng.normal(size=(300, 6)).round(2), columns=list("abcdef")).assign(
        id=range(300)
    )
    X.loc[[17, 140, 222], "e"] = [19.5, -15, 12]
    page = render_report(model := wm.AutoOneClassSVM().fit(X), X)
    worst = parse_table(page, "The worst rows")
    assert [row[0] for row in worst[:3]] == ["18", "141", "223"]
    assert float(worst[0][1]) == pytest.approx(model.decision_function(X)[17], rel=0.01)
    assert worst[0][2].startswith("e is 19.5 (median")
    assert parse_table(page, "Columns that make rows unusual")[0][0] == "e"
    assert parse_table(page, "Columns that were left out")[0][0] == "id"


@pytest.mark.parametrize("n_classes", [7, 30])
def test_confusions_are_highlighted_and_page_fits_narrow_viewport(
    render_report, rng, n_classes, tmp_path
):
    names = np.array(
        [f"Manchot à jugulaire (Pygoscelis_antarctica)\xa0{n}" for n in range(n_classes)]
    )
    labels = np.arange(10 * n_classes) % n_classes
    X = pd.DataFrame({"a_very_long_name_" * 5: labels // 2 + rng.normal(0, 0.05, len(labels))})
    model = wm.AutoSVC(kernel="rbf", C=10, gamma=10).fit(X, names[labels])
    page = render_report(model, X, names[labels], 2 * np.arange(len(X)))
    counts = np.array(model.report_["held_out"]["confusion"])
    np.fill_diagonal(counts, 0)
    marked = [int(n) for n in re.findall(r"<mark>(\d+)", page)]
    assert sorted(marked)[::-1] == sorted(counts[counts > 0])[::-1][: 10 if n_classes > 7 else None]
    assert (
        len({row[0] for row in parse_table(page, "By class")}) == n_classes and "\\xa0" not in page
    )
    for number, true_class, _ in parse_table(page, "The worst rows"):
        assert names[labels[(int(number) - 1) // 2]].replace("\xa0", " ") == true_class
    if CHROMIUM is None:
        pytest.skip("the width needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        tab = browser.new_page(viewport={"width": 390, "height": 800})
        tab.goto((tmp_path / "page.html").as_uri())
        assert tab.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("estimator", [wm.AutoSVC, wm.AutoSVR])
def test_report_ranks_predictive_words_first(render_report, rng, estimator, kernel):
    y, filler = np.arange(120) % 2, [f"word{number}" for number in range(40)]
    texts = [" ".join([*rng.choice(filler, 7), ["awful", "superb"][label]]) for label in y]
    X = pd.DataFrame({"stars": rng.normal(size=120), "review": texts})
    page = render_report(estimator(kernel=kernel, C=1, gamma=0.1).fit(X, y), X, y)
    top_words = {
        class_name: words.split(",")[0]
        for class_name, words in parse_table(page, "Words in review")
    }
    class_names = ["0", "1"] if estimator is wm.AutoSVC else ["lower values", "higher values"]
    assert top_words == dict(zip(class_names, ["“awful”", "“superb”"], strict=True))
    assert parse_table(page, "Columns")[0][0] == "review"


def test_report_names_libsvm_features_by_file_index(render_report, rng):
    X = sparse.csr_array(rng.normal(size=(60, 2)))
    y = (X.toarray()[:, 1] > 0) * 1
    page = render_report(
        wm.AutoSVC(kernel="linear", C=1).fit(Table(X, first_column_number=1), y), X, y
    )
    assert parse_table(page, "Columns")[0][0] == "feature 2"
    boundary_svg = base64.b64decode(re.findall('base64,(.*?)"', page)[-1]).decode()
    assert ">x2<" in boundary_svg and ">x0<" not in boundary_svg


def test_report_warns_about_class_without_held_out_rows(render_report):
    X, y = pd.DataFrame({"day": np.arange(100) ** 1.5}), np.repeat(["old", "new"], 50)
    page = render_report(wm.AutoSVC(kernel="linear", C=1, time="day").fit(X, y), X, y)
    assert "no held-out row, and so no score: old." in page


def test_cell_and_label_text_does_not_change_what_is_reported_as_unused(render_report, rng):
    X = pd.DataFrame({"height": rng.normal(size=60).astype(object), "site": "north"})
    y = (X["height"] > 0).to_numpy(int)
    X.loc[3, "height"] = "pruned"
    model = wm.AutoSVC(kernel="linear", C=1).fit(X, y)
    page = render_report(model, X, y, None, InputSummary(merged_labels={"Left out": "left out"}))
    ((name, description),) = parse_table(page, "Columns that were used")
    assert name == "height" and "1 of them text" in description
    assert parse_table(page, "Columns that were left out") == [["site", "constant"]]
    assert "none was left out" in page
