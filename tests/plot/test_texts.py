"""Every text artist lies inside its figure, is not truncated, and overlaps no other text."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from sklearn.model_selection import GridSearchCV

import widemargin as wm
from widemargin import plot
from widemargin.cli.report.markup import FIGURE_SIZE_INCHES
from widemargin.plot import style

CLASSES = np.array(
    [f"Manchot à jugulaire (Pygoscelis antarctica), Île\xa0n° {n}" for n in range(30)]
)
COLUMNS = [
    "Épaisseur du culmen mesurée à la base du bec, en millimètres",
    "WIDTH_OF_THE_WING_MEASURED_FROM_SHOULDER_TO_TIP_IN_MM",
    "Körpergewicht_bei_der_ersten_Wägung_nach_der_Mauser_in_Gramm",
    "x",
]


@pytest.fixture(scope="module")
def plot_functions():
    rng, labels = np.random.default_rng(0), np.arange(240) % 30
    centers = rng.normal(0, 3, (30, 4))
    X = pd.DataFrame(centers[labels] + rng.normal(size=(240, 4)), columns=COLUMNS)
    y, y_binary = CLASSES[labels], CLASSES[labels % 2]
    y_regression = pd.Series(3e5 + 1e5 * np.tanh(X["x"]) + rng.normal(0, 1e4, 240), name=COLUMNS[0])
    multiclass = wm.SVC().fit(X, y)
    binary = wm.SVC(probability=True, random_state=0).fit(X, y_binary)
    regressor = wm.AutoSVR(kernel="linear", C=1).fit(X, y_regression)
    grid = {"C": np.logspace(-3, 1, 13), "gamma": [1e-5, 0.1], "kernel": ["rbf", "laplacian"]}
    search = GridSearchCV(wm.SVC(), grid, cv=2).fit(X[:20], y_binary[:20])
    return {
        "plane": lambda ax: plot.boundary(multiclass, X, y, ax=ax),
        "slice": lambda ax: plot.boundary(binary, X, y_binary, features=COLUMNS[1:3], ax=ax),
        "line": lambda ax: plot.boundary(multiclass, X, y, features=COLUMNS[:1], ax=ax),
        "surface": lambda _: plot.boundary(binary, X, y_binary, features=COLUMNS[:3]),
        "lift": lambda _: plot.lift(X[COLUMNS[:2]], y_binary),
        "sweep": lambda _: plot.sweep(wm.SVC(), X[COLUMNS[:2]], y_binary, C=[1, 10])[0],
        "tube": lambda ax: plot.tube(regressor, X, y_regression, ax=ax),
        "tuning": lambda ax: plot.tuning(search, ax=ax),
        "contributions": lambda ax: plot.contributions(wm.explain(multiclass, X[:1]), 0, ax=ax),
        "roc": lambda ax: plot.roc(multiclass, X, y, ax=ax),
        "precision_recall": lambda ax: plot.precision_recall(multiclass, X, y, ax=ax),
        "calibration": lambda ax: plot.calibration(binary, X, y_binary, ax=ax),
        "residuals": lambda ax: plot.residuals(regressor, ax=ax),
        "intervals": lambda ax: plot.intervals(regressor, ax=ax),
    }


def collect_text_boxes(figure, monkeypatch):
    """Return the bounding box of each text that is drawn. Matplotlib also keeps texts that it
    never draws, such as ticks beyond the axis limits."""
    boxes, original_draw = {}, Text.draw

    def record_box(text, renderer):
        original_draw(text, renderer)
        if text.get_visible() and text.get_text():
            boxes[text] = Text.get_window_extent(text, renderer)

    monkeypatch.setattr(Text, "draw", record_box)
    figure.draw_without_rendering()
    return boxes


@pytest.mark.parametrize(
    "name", ["plane", "slice", "line", "surface", *sorted({*plot.__all__} - {"boundary"})]
)
def test_texts_fit_figure_without_overlap(plot_functions, name, monkeypatch):
    monkeypatch.setattr("widemargin.plot.boundaries.MAX_GRID_WORK", 1)
    ax = plot_functions[name](style.create_figure(FIGURE_SIZE_INCHES).add_subplot())
    boxes, figure_box = collect_text_boxes(ax.figure, monkeypatch), ax.figure.bbox.padded(1)
    plt.close("all")
    assert not [
        t for t, box in boxes.items() if not all(map(figure_box.contains, *box.get_points().T))
    ]
    assert ax.bbox.height > 150 and ax.bbox.width > 150
    # The bounding boxes of rotated 3D labels overlap even if the text does not.
    if ax.name != "3d":
        pairs = itertools.combinations(boxes, 2)
        assert not [(a, b) for a, b in pairs if boxes[a].padded(-1).overlaps(boxes[b].padded(-1))]
    if name in ("plane", "line"):
        texts = {" ".join(text.get_text().split()) for text in boxes}
        assert texts >= {label.replace("\xa0", " ") for label in CLASSES}
