"""Exact, fast support vector machines: a drop-in for `sklearn.svm`."""

import importlib
from typing import TYPE_CHECKING, Any

from widemargin import public
from widemargin.public import __version__ as __version__

if TYPE_CHECKING:
    from widemargin import plot as plot
    from widemargin.automatic.classification import AutoSVC as AutoSVC
    from widemargin.automatic.outliers import AutoOneClassSVM as AutoOneClassSVM
    from widemargin.automatic.regression import AutoSVR as AutoSVR
    from widemargin.estimators.classifiers import SVC as SVC
    from widemargin.estimators.classifiers import MaxMarginClassifier as MaxMarginClassifier
    from widemargin.estimators.classifiers import NuSVC as NuSVC
    from widemargin.estimators.classifiers import RobustSVC as RobustSVC
    from widemargin.estimators.linear import LinearSVC as LinearSVC
    from widemargin.estimators.linear import LinearSVR as LinearSVR
    from widemargin.estimators.linear import l1_min_c as l1_min_c
    from widemargin.estimators.nystrom import NystromSVC as NystromSVC
    from widemargin.estimators.nystrom import NystromSVR as NystromSVR
    from widemargin.estimators.outliers import OneClassSVM as OneClassSVM
    from widemargin.estimators.regressors import SVR as SVR
    from widemargin.estimators.regressors import NuSVR as NuSVR
    from widemargin.estimators.scaling import ScalingWarning as ScalingWarning
    from widemargin.formats.exporters.libsvm_model import from_libsvm as from_libsvm
    from widemargin.formats.exporters.libsvm_model import to_libsvm as to_libsvm
    from widemargin.formats.exporters.onnx_export import to_onnx as to_onnx
    from widemargin.formats.exporters.onnx_pipelines import (
        register_with_skl2onnx as register_with_skl2onnx,
    )
    from widemargin.formats.exporters.scikit_learn import from_sklearn as from_sklearn
    from widemargin.formats.exporters.scikit_learn import to_sklearn as to_sklearn
    from widemargin.formats.model_files.model_file import load as load
    from widemargin.formats.model_files.model_file import save as save
    from widemargin.formats.model_files.model_file import trusted_types as trusted_types
    from widemargin.inspection.attribution import explain as explain
    from widemargin.inspection.geometry import margins as margins
    from widemargin.patching import patch_sklearn as patch_sklearn
    from widemargin.patching import unpatch_sklearn as unpatch_sklearn
    from widemargin.tuning.search import SVCCV as SVCCV
    from widemargin.tuning.search import SVRCV as SVRCV

__all__ = list(public.MODULES_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module(f"{__name__}.plot")
    if name not in public.MODULES_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = public.import_public_object(name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *public.MODULES_BY_NAME, "plot"})
