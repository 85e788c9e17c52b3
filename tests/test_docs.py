import re
import runpy
import shutil
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/guide.md",
        "docs/margins.md",
        "docs/models.md",
        "docs/scaling.md",
        "docs/tables.md",
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    namespace = {}
    exec("\n".join(blocks), namespace)
    plt.close("all")
    assert namespace["model"].n_features_in_ > 1


def test_example_scripts_generate_every_linked_figure(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["example", str(tmp_path)])
    for script in (ROOT / "examples").glob("*.py"):
        runpy.run_path(str(script))
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    linked_figures = set(re.findall(r"\(figures/(.*?)\)", pages))
    assert linked_figures == {path.name for path in tmp_path.iterdir()}
    assert linked_figures == {path.name for path in (ROOT / "docs" / "figures").iterdir()}


def test_reference_matches_docstrings():
    generated = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["render_page"]()
    assert generated == (ROOT / "docs" / "reference.md").read_text("utf-8")
