import datetime
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import compute_outputs, make_blobs
from scipy import sparse
from sklearn.model_selection import KFold

import widemargin
from widemargin import SVC, SVCCV, SVR, AutoSVC, LinearSVC, LinearSVR, load, margins, save
from widemargin.formats.model_files.migrations import FORMAT_VERSION, migrate_model
from widemargin.formats.model_files.model_file import ModelFileError
from widemargin.formats.model_files.saved_object import SavedObject
from widemargin.tables.notes import ColumnNote

X, y = make_blobs(60, k=3, gap=4)
ESTIMATOR_NAMES = [
    name for name in widemargin.__all__ if name.endswith(("SVC", "SVR", "SVM", "CV", "Classifier"))
]
FIXTURES = Path(__file__).parent / "fixtures"


def make_mixed_table(n_rows=60):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "size": np.where(
                np.arange(n_rows) < 3, np.nan, np.exp(3 * np.sin(np.arange(n_rows)) ** 9)
            ),
            "kind": np.array(["a", "b", "c"])[np.arange(n_rows) % 3],
            "day": pd.date_range("2020-01-01", periods=n_rows, freq="9D"),
            "note": [
                " ".join(rng.choice(["aa", "bb", "cc", "dd", "ee"], 5)) for _ in range(n_rows)
            ],
        }
    )


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_every_estimator_round_trips(name, container, tmp_path):
    model = getattr(widemargin, name)().fit(container(X), y)
    save(model, tmp_path / "model.wm")
    loaded = load(tmp_path / "model.wm")
    assert loaded.get_params() == model.get_params()
    assert loaded.get_fitted_state().keys() == model.get_fitted_state().keys()
    np.testing.assert_array_equal(compute_outputs(loaded, X), compute_outputs(model, X))


@pytest.mark.parametrize(
    "model",
    [
        SVC(
            C=np.inf, class_weight={"a": 2}, probability=True, random_state=np.random.RandomState(1)
        ),
        SVCCV(Cs=np.logspace(0, 1, 2), cv=KFold(3), probability=True),
        LinearSVC(probability=True),
    ],
    ids=["SVC", "SVCCV", "LinearSVC"],
)
def test_unusual_parameters_feature_names_and_labels_round_trip(model, tmp_path):
    frame = pd.DataFrame(X, columns=list("wxyz"))
    save(model.fit(frame, pd.Series(np.array(["a", "b", "é"])[y])), tmp_path / "model.wm")
    loaded = load(tmp_path / "model.wm")
    np.testing.assert_array_equal(loaded.predict_proba(frame), model.predict_proba(frame))
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_loads_with_the_same_predictions(version, tmp_path):
    for name, expected in json.loads((FIXTURES / f"version-{version}.json").read_text()).items():
        data = make_mixed_table() if name == "automatic" else X
        save(migrated := load(FIXTURES / f"version-{version}-{name}.wm"), tmp_path / "resaved.wm")
        for model in migrated, load(tmp_path / "resaved.wm"):
            np.testing.assert_allclose(model.predict_proba(data[:5]), expected, atol=1e-9)


@pytest.mark.parametrize("version", [1, 2])
def test_migration_adds_the_fitted_nu(version, tmp_path):
    """Each release fitted these models with nu=0.3."""
    rows = make_blobs(60, k=3)[0][:3]
    for name, expected in json.loads((FIXTURES / f"version-{version}-nu.json").read_text()).items():
        save(migrated := load(FIXTURES / f"version-{version}-{name}.wm"), tmp_path / "resaved.wm")
        for model in migrated, load(tmp_path / "resaved.wm"):
            np.testing.assert_allclose(model.decision_function(rows), expected, atol=1e-9)
            fitted_nu = getattr(model, "estimator_", model).nu_
            np.testing.assert_array_equal(
                fitted_nu, [0.3] * 3 if name == "nu" else 0.3, strict=True
            )


@pytest.mark.parametrize("version", [1, 2])
def test_migration_adds_the_decision_weights(version):
    """Version 2 omits them when it saves a model of version 1 again."""
    model = SavedObject("LinearSVC", {"probA_": np.ones(1)}, {})
    migrate_model(model, version)
    assert model.fields["_decision_weights"] is None


def test_migration_prefers_the_fitted_nu_to_a_later_parameter():
    model = SavedObject(
        "OneClassSVM", {"_objective": {"nu": 0.2}, "intercept_": [1.0]}, {"nu": 0.9}
    )
    migrate_model(model, 2)
    assert model.fields["nu_"] == 0.2


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("dropped: constant", "dropped"),
        ("number, standardised; pruned, as it earned no weight", "pruned"),
        ("number, standardised; also dropped: no value occurs twice", "used"),
    ],
)
def test_migration_converts_column_notes_to_records(text, status):
    fields = {"encoders": [], "notes": [["height", text]], "usual_faults": {}}
    preprocessor = SavedObject("Preprocessor", fields)
    migrate_model(SavedObject("AutoSVC", {"preprocessor_": preprocessor, "report_": {}}), 2)
    note = ColumnNote(**fields["notes"][0].fields)
    assert (note.name, note.status, note.format_text()) == ("height", status, text)


@pytest.mark.parametrize("cell", ["secret", 'it\'s ) "so" \\', "; pruned, as it earned no weight"])
def test_migration_removes_quoted_cells(cell):
    text = f"number (1 of them text, such as {cell!r}); also 2 categories"
    fields = {"encoders": [], "notes": [["height", text]], "usual_faults": {}}
    report = {"columns": [["height", text]]}
    model = {"preprocessor_": SavedObject("Preprocessor", fields), "report_": report}
    migrate_model(SavedObject("AutoSVC", model), 2)
    expected = "number (1 of them text); also 2 categories"
    assert fields["notes"][0].fields["description"] == report["columns"][0][1] == expected


def test_version_1_model_reports_no_drift_after_migration(recwarn):
    model = load(FIXTURES / "version-1-automatic.wm")
    model.predict(make_mixed_table().assign(size=1e9, kind="unknown", day=pd.NaT, note=""))
    assert not recwarn.list


def test_version_3_stores_a_raised_nu():
    model = load(FIXTURES / "version-3-kernel.wm")
    assert model.nu == 0.1 and model.nu_.tolist() == [0.199, 0.332, 0.212]


DAYS = np.array(["2020-01-01", "2020-02-01", "2021-03-04"], "M8[D]")


@pytest.mark.parametrize(
    ("labels", "key"),
    [
        (DAYS, datetime.date(2020, 1, 1)),
        (DAYS.astype("M8[s]"), datetime.datetime(2020, 1, 1)),
        (DAYS.astype("M8[ns]"), pd.Timestamp("2020-01-01")),
        (DAYS.astype("M8[ns]") - DAYS[0], pd.Timedelta(0)),
        (DAYS - DAYS[0], datetime.timedelta(31)),
        (np.array([1, 2, 2**63], np.uint64), np.uint64(1)),
        (np.array([1, 2, 3], np.longdouble), np.longdouble(1)),
    ],
    ids=repr,
)
def test_labels_of_any_type_round_trip(labels, key, tmp_path):
    for model in SVC(class_weight={key: 2}), AutoSVC(C=1, kernel="linear"):
        save(model.fit(X, labels[y]), tmp_path / "model.wm")
        loaded = load(tmp_path / "model.wm")
        np.testing.assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
        assert loaded.get_params() == model.get_params()
        assert repr(margins(loaded, X, labels[y])) == repr(margins(model, X, labels[y]))


def test_preprocessing_round_trips(tmp_path):
    model = AutoSVC().fit(make_mixed_table(), np.arange(60) % 3)
    save(model, tmp_path / "model.wm")
    loaded = load(tmp_path / "model.wm")
    assert loaded.summary() == model.summary()
    np.testing.assert_array_equal(
        compute_outputs(loaded, make_mixed_table()), compute_outputs(model, make_mixed_table())
    )


@pytest.mark.parametrize("n_classes", [2, 4])
def test_compact_linear_model_stores_only_its_weights(n_classes, tmp_path):
    data = make_blobs(2000, k=n_classes)
    model = SVC(kernel="linear").fit(*data)
    save(model, tmp_path / "model.wm", compact=True)
    assert (tmp_path / "model.wm").stat().st_size < 5000 < model.support_vectors_.nbytes
    np.testing.assert_allclose(
        compute_outputs(load(tmp_path / "model.wm"), data[0]),
        compute_outputs(model, data[0]),
        atol=1e-9,
    )


def test_save_rejects_a_callable_kernel(tmp_path):
    with pytest.raises(TypeError, match="never code"):
        save(SVC(kernel=lambda A, B: A @ B.T).fit(X, y), tmp_path / "model.wm")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def model_path(tmp_path):
    save(SVC().fit(X, y), tmp_path / "model.wm")
    return tmp_path / "model.wm"


def test_load_detects_truncation_and_corruption(model_path, rng):
    content, expected = model_path.read_bytes(), compute_outputs(load(model_path), X)
    for offset in rng.integers(0, len(content), 150):
        model_path.write_bytes(content[:offset])
        with pytest.raises(ModelFileError, match="truncated or damaged"):
            load(model_path)
        model_path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 0x55]) + content[offset + 1 :]
        )
        try:
            model = load(model_path)
        except ModelFileError:
            continue
        np.testing.assert_array_equal(
            compute_outputs(model, X), expected
        )  # the changed byte is unused


@pytest.mark.parametrize(
    ("edit_document", "message"),
    [
        (lambda document: document.update(version=99), "version 99.*Upgrade"),
        (lambda document: document["model"].update({"class": "os.system"}), "damaged"),
        (lambda document: document["model"]["fitted"].update(predict=1), "not fitted attributes"),
        (lambda document: document["model"]["fitted"].update(n_features_in_=9), "do not agree"),
        (
            lambda document: document["model"]["fitted"].update(
                dual_coef_=document["model"]["fitted"]["support_vectors_"]
            ),
            "do not agree",
        ),
        (lambda document: document.update(notes={"padding": " " * 10**7}), "oversized"),
    ],
)
def test_load_rejects_an_invalid_document(model_path, edit_document, message):
    with zipfile.ZipFile(model_path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["model.json"])
    edit_document(document)
    compression = zipfile.ZIP_DEFLATED if message == "oversized" else zipfile.ZIP_STORED
    with zipfile.ZipFile(model_path, "w", compression) as archive:
        for name, content in (members | {"model.json": json.dumps(document)}).items():
            archive.writestr(name, content)
    with pytest.raises(ModelFileError, match=message):
        load(model_path)


@pytest.mark.parametrize(
    "model",
    [
        SVC(probability=True, class_weight={0: 2}),
        SVC(kernel="linear"),
        SVR(),
        LinearSVC(probability=True),
        LinearSVR(),
    ],
    ids=str,
)
def test_load_rejects_arrays_with_wrong_length_or_nan(model, tmp_path):
    save(model.fit(pd.DataFrame(X + 50, columns=list("wxyz")), y), path := tmp_path / "model.wm")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    fitted = json.loads(members["model.json"])["model"]["fitted"]
    del fitted["n_iter_"]  # no prediction reads it
    files = [node["file"] for node in fitted.values() if isinstance(node, dict) and "file" in node]
    for file in files:
        array = np.load(io.BytesIO(members[file]))
        for damaged in (array[:-1], np.r_[array, array], array * np.nan)[: 3 * array.size]:
            np.save(content := io.BytesIO(), damaged)
            with zipfile.ZipFile(path, "w") as archive:
                for name, member in (members | {file: content.getvalue()}).items():
                    archive.writestr(name, member)
            with pytest.raises(ModelFileError, match="damaged"):
                load(path)
