"""Writing and reading the model files of LIBSVM's `svm-train` and `svm-predict`."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_outlier_detector

from widemargin.engine.kernels.definitions import Kernel
from widemargin.engine.models.expansion import Coefficients
from widemargin.engine.runtime.arrays import Array
from widemargin.estimators.classifiers import SVC, NuSVC
from widemargin.estimators.fitted_nu import FittedNuEstimator, make_constant_nu
from widemargin.estimators.outliers import OneClassSVM
from widemargin.estimators.regressors import SVR, NuSVR
from widemargin.estimators.view import EstimatorView, KernelExpansion, adopt_expansion, make_view
from widemargin.formats.atomic import open_atomic
from widemargin.formats.inner_estimator import unwrap_model
from widemargin.formats.readers.data_files import resize_columns
from widemargin.formats.readers.libsvm_data import parse_libsvm

SVM_TYPES = {
    "c_svc": SVC,
    "nu_svc": NuSVC,
    "one_class": OneClassSVM,
    "epsilon_svr": SVR,
    "nu_svr": NuSVR,
}
# LIBSVM's name for each of its kernels, keyed by the value of the parameter `kernel`.
KERNEL_TYPES = {"linear": "linear", "poly": "polynomial", "rbf": "rbf", "sigmoid": "sigmoid"}


def to_libsvm(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a model that `svm-predict` reads. With probabilities, run it with ``-b 1``."""
    estimator, preprocessor, target_transform, _ = unwrap_model(model)
    scale = target_transform.scale
    if preprocessor is not None or not target_transform.is_proportional:
        raise ValueError(
            "This model prepares its columns or its target, and a LIBSVM model file cannot store "
            "preprocessing. Export it as ONNX, or train on numeric columns without scaling "
            "(--no-scale, scale=False)."
        )
    view = make_view(estimator)
    expansion = view.to_expansion()
    if (kernel := expansion.kernel).name not in KERNEL_TYPES:
        raise ValueError(
            f"LIBSVM has no {kernel.name} kernel. Export the model as ONNX, or train it with one "
            f"of the kernels {', '.join(KERNEL_TYPES)}."
        )
    header: dict[str, Any] = {
        "svm_type": _get_svm_type(estimator),
        "kernel_type": KERNEL_TYPES[kernel.name],
        **kernel.get_formula_params(),
        "nr_class": len(estimator.classes_) if is_classifier(estimator) else 2,
        "total_sv": expansion.vectors.shape[0],
    }
    classifier_fields: dict[str, Any] = {}
    if is_classifier(estimator):
        expansion, classifier_fields = _convert_classifier(view, expansion)
    dual_coef, intercepts, _ = expansion.coefficients
    header |= {"rho": -scale * intercepts, **classifier_fields}
    vectors = sparse.csr_array(expansion.vectors).sorted_indices()
    with open_atomic(path) as stream:
        for key, values in header.items():
            stream.write(f"{key} {' '.join(map(str, np.ravel(values).tolist()))}\n".encode())
        stream.write(b"SV\n")
        for weights, start, stop in zip(
            scale * dual_coef.T, vectors.indptr, vectors.indptr[1:], strict=False
        ):
            entries = zip(
                vectors.indices[start:stop].tolist(), vectors.data[start:stop].tolist(), strict=True
            )
            tokens = [
                *map(repr, weights.tolist()),
                *(f"{column + 1}:{value!r}" for column, value in entries),
            ]
            stream.write(f"{' '.join(tokens)}\n".encode())


def _get_svm_type(estimator: Any) -> str:
    for svm_type, estimator_class in SVM_TYPES.items():
        if type(estimator) is estimator_class:
            return svm_type
    if is_classifier(estimator):
        return "c_svc"
    return "one_class" if is_outlier_detector(estimator) else "epsilon_svr"


def _convert_classifier(
    view: EstimatorView, expansion: KernelExpansion
) -> tuple[KernelExpansion, dict[str, Any]]:
    """Return `expansion` in LIBSVM's sign and class order, and the classifier's header fields."""
    labels, sigmoids = view.classes, view.sigmoids
    if labels.dtype.kind not in "iubf" or (np.abs(labels.astype(float)) >= 2**31).any():
        raise ValueError(
            f"LIBSVM's labels are 32-bit integers, and this model's are {labels.tolist()[:3]}... "
            "Export it as ONNX, or train on integer labels."
        )
    if len(labels) > 2 and sigmoids is None and getattr(view.estimator, "break_ties", False):
        raise ValueError("LIBSVM cannot break tied votes by score. Set break_ties=False.")
    fields = {}
    if sigmoids is not None:
        if view.is_one_vs_rest:
            raise ValueError("LIBSVM has no one-vs-rest probabilities. Set probability=False.")
        if sigmoids.decision_weights is not None:
            raise ValueError(
                "LIBSVM predicts the most probable class, and this model multiplies each "
                "probability by a class weight. Export it as ONNX, or set probability=False."
            )
        # LIBSVM's probability of the first class of a pair is 1 / (1 + exp(A * value + B)).
        sign = 1 if len(labels) == 2 else -1
        fields = {"probA": -sigmoids.slopes, "probB": sign * sigmoids.offsets}
    if len(labels) == 2:
        expansion = _negate_expansion(expansion)
    elif expansion.tie_breaks is not None:
        order = np.argsort(-expansion.tie_breaks)
        expansion, pair_indices, signs = _permute_classes(expansion, order)
        labels = labels[order]
        if fields:
            fields["probA"] = fields["probA"][pair_indices]
            fields["probB"] = signs * fields["probB"][pair_indices]
    n_support = expansion.coefficients.counts
    return expansion, {"label": labels.astype(int), **fields, "nr_sv": n_support}


def _negate_expansion(expansion: KernelExpansion) -> KernelExpansion:
    """A positive binary decision value means the first class in LIBSVM, and the second here."""
    dual_coef, intercepts, n_support = expansion.coefficients
    return expansion._replace(coefficients=Coefficients(-dual_coef, -intercepts, n_support))


def _permute_classes(
    expansion: KernelExpansion, order: Array
) -> tuple[KernelExpansion, Array, Array]:
    """Return the equivalent one-vs-one model whose class i is the old class `order[i]`.

    Also return, for each new class pair, its old pair index and a sign that is -1 if its two
    classes are swapped.
    """
    dual_coef, intercepts, n_support = expansion.coefficients
    n_classes, starts = len(n_support), np.cumsum(n_support) - n_support
    vector_indices = [np.arange(starts[old], starts[old] + n_support[old]) for old in order]
    blocks = []
    for new, old in enumerate(order):
        other_classes = np.delete(order, new)
        keeps_order = (other_classes > old) == (np.delete(np.arange(n_classes), new) > new)
        block = dual_coef[other_classes - (other_classes > old)][:, vector_indices[new]]
        blocks.append(np.where(keeps_order, 1, -1)[:, None] * block)
    first, second = (order[classes] for classes in np.triu_indices(n_classes, 1))
    low, high, signs = np.minimum(first, second), np.maximum(first, second), np.sign(second - first)
    pair_indices = low * (2 * n_classes - low - 1) // 2 + high - low - 1
    coefficients = Coefficients(
        np.hstack(blocks), signs * intercepts[pair_indices], n_support[order]
    )
    vectors = expansion.vectors[np.concatenate(vector_indices)]
    return KernelExpansion(expansion.kernel, vectors, coefficients), pair_indices, signs


def from_libsvm(path: str | os.PathLike[str], n_features: int | None = None) -> Any:
    """Read a model of `svm-train`. The file does not say how many features there are: without
    `n_features`, it is the highest index in any support vector."""
    content = Path(path).read_bytes()
    try:
        return _parse_model(content.splitlines(), Path(path), n_features)
    except KeyError as error:
        raise ValueError(
            f"{path} is not a usable LIBSVM model: {error} is missing or unknown."
        ) from None
    except (ValueError, IndexError) as error:
        raise ValueError(f"{path} is not a usable LIBSVM model: {error}") from None


def _parse_model(lines: list[bytes], path: Path, n_features: int | None) -> Any:
    header, token_lines = {}, (line.decode().split() for line in lines)
    for key, *values in filter(None, token_lines):
        if key == "SV":
            break
        header[key] = values

    def parse_field(key: str, default: float | None = None) -> Array:
        return np.array(header[key] if default is None else header.get(key, [default]), float)

    estimator_class, (kernel_type,) = SVM_TYPES[header["svm_type"][0]], header["kernel_type"]
    kernel_names = {libsvm_name: name for name, libsvm_name in KERNEL_TYPES.items()}
    if kernel_type not in kernel_names:
        raise ValueError(f"kernel_type is {kernel_type}, not one of {', '.join(kernel_names)}.")
    params = parse_field("gamma", 1)[0], parse_field("coef0", 0)[0], parse_field("degree", 3)[0]
    kernel = Kernel.from_name(kernel_names[kernel_type], *params)
    rows, n_classes = list(filter(None, token_lines)), int(parse_field("nr_class")[0])
    if len(rows) != parse_field("total_sv")[0]:
        raise ValueError(
            f"total_sv is {header['total_sv'][0]}, but the file holds {len(rows)} support vectors."
        )
    if n_classes < 2:
        raise ValueError(f"nr_class is {n_classes}, but must be at least 2.")
    n_coefs = n_classes - 1  # per support vector
    dual_coef = np.array([row[:n_coefs] for row in rows], float).reshape(len(rows), n_coefs)
    text = "\n".join(" ".join(["0", *row[n_coefs:]]) for row in rows)
    vectors, _ = parse_libsvm(text.encode(), path, len(lines) - len(rows) + 1)
    if n_features is not None and n_features < vectors.shape[1]:
        raise ValueError(
            f"its support vectors use {vectors.shape[1]} features, but n_features={n_features}."
        )
    vectors = resize_columns(vectors, n_features or vectors.shape[1])

    model = estimator_class(
        kernel=kernel.name, gamma=kernel.gamma, coef0=kernel.coef0, degree=kernel.degree
    )
    n_support = parse_field("nr_sv").astype(int) if is_classifier(model) else np.array([len(rows)])
    coefficients = Coefficients(dual_coef.T.copy(), -parse_field("rho"), n_support)
    expansion = KernelExpansion(kernel, vectors, coefficients)
    if is_classifier(model):
        labels = parse_field("label").astype(int)
        expansion, pair_indices, signs = _permute_classes(expansion, order := np.argsort(labels))
        expansion = _negate_expansion(expansion) if n_classes == 2 else expansion
        model.classes_ = labels[order]
        model.class_weight_ = np.ones(n_classes)
        model.probability = has_sigmoids = "probA" in header
        model.probA_ = parse_field("probA")[pair_indices] if has_sigmoids else np.empty(0)
        model.probB_ = signs * parse_field("probB")[pair_indices] if has_sigmoids else np.empty(0)
        model._decision_weights = None  # LIBSVM predicts the most probable class
        tie_breaks = -order / (2 * n_classes) if n_classes > 2 else None
        expansion = expansion._replace(tie_breaks=tie_breaks)
    if isinstance(model, FittedNuEstimator):
        model.nu_ = make_constant_nu(model.nu, len(n_support))
    adopt_expansion(model, expansion)
    return model
