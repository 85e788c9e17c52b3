import io
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from reference import compute_outputs, make_blobs, make_documents, make_wave
from scipy import sparse
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin as wm
from widemargin import plot
from widemargin.engine.kernels.definitions import BUILTIN_KERNEL_NAMES
from widemargin.inspection.model_adapter import ModelAdapter
from widemargin.plot import boundaries, projections
from widemargin.plot.isosurface import compute_zero_isosurface
from widemargin.plot.style import format_model_title

X, y = make_blobs(80, d=2, gap=2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def find_artists(ax, gid):
    return [child for child in ax.get_children() if child.get_gid() == gid]


def get_vertices(ax, gid):
    return np.vstack(
        [path.vertices for artist in find_artists(ax, gid) for path in artist.get_paths()]
    )


@pytest.mark.parametrize("model", [wm.SVC(), wm.SVC(kernel="linear"), wm.LinearSVC()], ids=repr)
def test_contours_match_decision_function(model):
    input_ax = plt.figure().add_subplot()
    ax = plot.boundary(model.fit(X, y), X, y, ax=input_ax)
    assert ax is input_ax
    np.testing.assert_allclose(model.decision_function(get_vertices(ax, "boundary")), 0, atol=2e-3)
    np.testing.assert_allclose(
        abs(model.decision_function(get_vertices(ax, "margin"))), 1, atol=2e-3
    )
    circled = find_artists(ax, "support-vectors")[0].get_offsets()
    np.testing.assert_array_equal(circled, X[wm.margins(model, X, y).multipliers > 1e-6])


def test_boundary_draws_threshold_surface_and_slice():
    X_wide, labels = make_blobs(80, d=4, gap=2)
    model = wm.SVC(kernel="linear").fit(X_wide[:, :1], labels)
    thresholds = get_vertices(plot.boundary(model, X_wide[:, :1], labels), "boundary")[:, 0]
    np.testing.assert_allclose(thresholds, -model.intercept_[0] / model.coef_[0, 0])

    ax = plot.boundary(wm.SVC().fit(X_wide[:, :3], labels), X_wide[:, :3], labels)
    assert ax.name == "3d" and find_artists(ax, "boundary")

    ax = plot.boundary(model.fit(X_wide, labels), X_wide, labels, features=(3, 1))
    line = get_vertices(ax, "boundary")
    rows = np.tile(np.median(X_wide, axis=0), (len(line), 1))
    rows[:, [3, 1]] = line
    np.testing.assert_allclose(model.decision_function(rows), 0, atol=1e-9)
    assert "median" in find_artists(ax, "caption")[0].get_text()


def test_isosurface_matches_sphere_radius_and_area():
    grid_axes = [np.linspace(-2, 2, 21)] * 3
    faces = compute_zero_isosurface(
        sum(axis**2 for axis in np.meshgrid(*grid_axes)) - 1.1**2, grid_axes
    )
    np.testing.assert_allclose(np.linalg.norm(faces, axis=2), 1.1, atol=0.03)
    diagonals = np.cross(faces[:, 2] - faces[:, 0], faces[:, 3] - faces[:, 1])
    assert np.linalg.norm(diagonals, axis=1).sum() / 2 == pytest.approx(4 * np.pi * 1.21, rel=0.05)


@pytest.mark.parametrize(
    "data", [make_blobs(90, d=6, k=3), make_documents(90)], ids=["dense", "text"]
)
@pytest.mark.parametrize(
    "model",
    [wm.SVC(), wm.SVC(kernel="poly"), wm.SVC(kernel="linear"), wm.LinearSVC(), wm.OneClassSVM()],
    ids=repr,
)
def test_restricted_model_matches_full_model_on_plane(model, data, rng):
    adapter = ModelAdapter(model.fit(*data))
    origin, basis = rng.normal(size=data[0].shape[1]) / 50, np.eye(2, data[0].shape[1])[::-1]
    plane_adapter, to_features = projections._restrict_to_plane(adapter, origin, basis)
    points = rng.normal(size=(20, 2))
    expected = compute_outputs(model, origin + points @ basis)
    np.testing.assert_allclose(
        compute_outputs(plane_adapter.estimator, to_features(points)), expected, atol=1e-9
    )
    caption = find_artists(plot.boundary(model, *data), "caption")[0].get_text().replace("\n", " ")
    is_hyperplane = adapter.view.is_linear and len(model.classes_) == 2
    assert "Projected" in caption and ("100%" in caption or not is_hyperplane)


@pytest.mark.parametrize("kernel", BUILTIN_KERNEL_NAMES)
def test_every_kernel_plots_data_at_domain_boundary(kernel, monkeypatch):
    monkeypatch.setattr(boundaries, "MAX_GRID_WORK", 1)
    rows, labels = make_blobs(60, d=5, gap=3)
    rows = np.maximum(rows, 0)
    model = wm.SVC(kernel=kernel).fit(rows, labels)
    for data, features in (rows, None), (sparse.csr_array(rows), [0, 1]):
        assert find_artists(
            plot.boundary(model, data, labels, features=features), "support-vectors"
        )
    assert find_artists(
        plot.tube(wm.SVR(kernel=kernel).fit(rows[:, :1], labels), rows[:, :1], labels), "tube"
    )
    adapter = ModelAdapter(model)
    projection = projections.PlotProjection(
        rows, [], *projections._restrict_to_plane(adapter, rows[0], np.eye(2, 5))
    )
    plane_values = projection.adapter.view.compute_decision_values(
        projection.to_features(rows[:, :2])
    )[0]
    expected = model.decision_function(rows[0] + rows[:, :2] @ np.eye(2, 5))
    np.testing.assert_allclose(plane_values, expected, atol=1e-7)


def test_names_and_labels_are_rendered_literally():
    frame = pd.DataFrame(X, columns=["$a_{$ cost", "b"])
    labels = np.array(["$\\frac{$", "_hidden"])[y]
    ax = plot.boundary(make_pipeline(StandardScaler(), wm.SVC()).fit(frame, labels), frame, labels)
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.StringIO(), format="svg")
    assert all(f">{text}<" in svg.getvalue() for text in ("$a_{$ cost", "$\\frac{$", "_hidden"))


def test_automatic_model_plots_use_raw_columns_and_kernel_names():
    table = pd.read_csv(Path(__file__).parents[2] / "examples" / "penguins.csv")
    species = table.pop("species")
    model = wm.AutoSVC().fit(table, species)
    ax = plot.boundary(model, table, species, features=["Bill Length mm", "bill_depth_mm"])
    assert ax.get_xlabel() == "bill_length_mm" and find_artists(ax, "support-vectors")
    with pytest.raises(ValueError, match="'island' is not one"):
        plot.boundary(model, table, features=["island"])
    rows = [label.get_text().split(",")[0] for label in plot.tuning(model).get_yticklabels()]
    assert set(rows) == {params["kernel"] for params in model.cv_results_["params"]}


@pytest.mark.parametrize("n_features", [1, 3])
def test_tube_contains_all_rows_except_support_vectors(n_features):
    data, target = make_wave(70, n_features)
    model = wm.NuSVR(nu=0.3).fit(data, target)
    ax = plot.tube(model, data, target)
    curve, points = find_artists(ax, "function")[0].get_data(), ax.collections[1].get_offsets()
    errors = abs(points[:, 1] - np.interp(points[:, 0], *curve))
    assert (np.delete(errors, model.support_) < model.epsilon_ + 1e-3).all()
    assert (errors[model.support_] > model.epsilon_ - 1e-3).all()


def test_sweep_draws_one_panel_per_combination():
    estimator = wm.SVC()
    panels = plot.sweep(estimator, X, y, kernel=["linear", "rbf"], C=[0.01, 1, 100])
    assert panels.shape == (2, 3) and panels[1, 2].get_title() == "kernel=rbf, C=100"
    counts = [len(find_artists(ax, "support-vectors")[0].get_offsets()) for ax in panels[0]]
    assert counts == sorted(set(counts), reverse=True) and not hasattr(estimator, "support_")
    tube_ax = plot.sweep(wm.SVR(), *make_wave(40, 1), epsilon=[0.1, 1])[1]
    legend_labels = [text.get_text() for text in tube_ax.figure.legends[0].get_texts()]
    assert find_artists(tube_ax, "tube") and legend_labels.count("tube") == 1
    with pytest.raises(ValueError, match="one or two parameters"):
        plot.sweep(estimator, X, y)


def test_heat_map_matches_mean_test_scores():
    grid = {"C": [0.1, 1, 10], "gamma": [0.01, 1]}
    for search in wm.SVCCV(Cs=grid["C"], gammas=grid["gamma"]), GridSearchCV(wm.SVC(), grid):
        scores = search.fit(X, y).cv_results_["mean_test_score"]
        np.testing.assert_array_equal(plot.tuning(search).images[0].get_array().T.ravel(), scores)


def test_lift_draws_separating_plane():
    ax = plot.lift()
    assert ax.get_zlabel() == "z = x² + y²" and find_artists(ax, "boundary")


def test_contribution_bars_are_sorted_by_magnitude():
    explanation = wm.explain(wm.SVC().fit(X, y), X)
    widths = [bar.get_width() for bar in plot.contributions(explanation, 0).patches]
    assert widths == sorted(explanation.contributions[0], key=abs)


def test_boundary_is_omitted_when_projection_hides_outliers(rng):
    rows = rng.normal(size=(400, 12))
    ax = plot.boundary(wm.OneClassSVM(nu=0.05, gamma=0.01).fit(rows), rows)
    assert not find_artists(ax, "boundary") and not ax.images
    assert "no boundary" in " ".join(find_artists(ax, "caption")[0].get_text().split())


@pytest.mark.filterwarnings("ignore:nu=0.05 is too small")
@pytest.mark.parametrize("class_count", [2, 3])
def test_title_shows_fitted_nu(class_count):
    data = make_blobs(120, 2, class_count, gap=0.8)
    model = wm.NuSVC(kernel="linear", nu=0.05).fit(*data)
    title = format_model_title(model)
    assert "nu=0.05" not in title and f"{model.nu_.max():.3g}" in title
