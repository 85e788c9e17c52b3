"""Replaces scikit-learn's estimators with widemargin's, for code that cannot be edited.

Each library is patched when the program imports it. This module must not import NumPy, which reads
variables such as OMP_NUM_THREADS only once, before the program could set them.
"""

import functools
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from widemargin import public
from widemargin.engine.runtime.import_hooks import PostImportHooks

_SVM_NAMES = (*public.SKLEARN_ESTIMATOR_NAMES, "l1_min_c")
# `python -m widemargin.run` for a child process, whose `sys.path` may not contain this package
# yet. The first argument is the package's parent directory. Windows allows no double quotes here.
_CHILD_COMMAND = (
    "import sys; sys.path.append(sys.argv.pop(1)); "
    "from widemargin.run import main; sys.path.pop(); main()"
)
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120

# The original value of each replaced attribute, keyed by its owner and name.
_replaced_attributes: dict[tuple[Any, str], Any] = {}


def patch_sklearn() -> None:
    """Make `sklearn.svm` give widemargin's estimators, in this process and in the worker processes
    that joblib or `multiprocessing` starts afterwards.

    Call it before importing the libraries that should use them: a module keeps the classes that it
    has already imported, and a warning names any that has.
    """
    if "sklearn.svm" in sys.modules and (packages := _find_importers_of_originals()):
        warnings.warn(
            f"{', '.join(packages)} imported from sklearn.svm before patch_sklearn(), and will go "
            "on using scikit-learn's classes. Patch first, or use python -m widemargin.run.",
            stacklevel=2,
        )
    _HOOKS.install()


def unpatch_sklearn() -> None:
    """Undo `patch_sklearn`. A module that has imported our classes meanwhile keeps them."""
    _HOOKS.uninstall()
    while _replaced_attributes:
        (owner, name), original = _replaced_attributes.popitem()
        setattr(owner, name, original)


def get_originals() -> dict[str, Any]:
    """Return scikit-learn's estimators and `l1_min_c`, whether or not the patch is installed."""
    svm = importlib.import_module("sklearn.svm")
    return {name: _replaced_attributes.get((svm, name), getattr(svm, name)) for name in _SVM_NAMES}


def _find_importers_of_originals() -> list[str]:
    """Return the packages that have already imported scikit-learn's estimators.

    Rebinding their names would not update the registries and subclasses built from them.
    """
    originals = get_originals().items()
    packages = {
        module_name.partition(".")[0]
        for module_name, module in list(sys.modules.items())
        if any(getattr(module, "__dict__", {}).get(name) is value for name, value in originals)
    }
    return sorted(packages - {"sklearn"})


def _replace_attribute(owner: Any, name: str, value: Any) -> None:
    _replaced_attributes.setdefault((owner, name), getattr(owner, name))
    setattr(owner, name, value)


def _patch_svm(svm: ModuleType) -> None:
    for name in _SVM_NAMES:
        _replace_attribute(svm, name, public.import_public_object(name))


def _patch_multiprocessing(util: ModuleType) -> None:
    """Start the interpreters of the spawn and forkserver methods under the runner.

    A fork server imports `__main__` before it receives any data, so only its command line is early
    enough. Both methods build it as `[python, *get_flags(), "-c", code]`.
    """
    if getattr(sys, "frozen", False):  # a frozen executable accepts no interpreter options
        return
    get_flags = util._args_from_interpreter_flags
    _replace_attribute(
        util,
        "_args_from_interpreter_flags",
        lambda: [*get_flags(), "-c", _CHILD_COMMAND, _PACKAGE_PARENT],
    )


def _patch_joblib(parallel: ModuleType) -> None:
    """Give loky's workers an initializer. This also stops joblib reusing unpatched workers."""
    configure = parallel.LokyBackend.configure

    @functools.wraps(configure)
    def configure_with_patch(backend: Any, *args: Any, **kwargs: Any) -> int:
        options = getattr(backend, "backend_kwargs", {}) | kwargs
        initargs = _PATCH_ON_UNPICKLE, options.get("initializer"), *options.get("initargs", ())
        kwargs |= {"initializer": _initialize_worker, "initargs": initargs}
        return configure(backend, *args, **kwargs)

    _replace_attribute(parallel.LokyBackend, "configure", configure_with_patch)


class _PatchOnUnpickle:
    """Unpickling the user's initializer imports its module, so the patch must come before that."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return patch_sklearn, ()


def _initialize_worker(_: None, initializer: Callable[..., Any] | None, *initargs: Any) -> None:
    if initializer is not None:
        initializer(*initargs)


_PATCH_ON_UNPICKLE = _PatchOnUnpickle()  # one instance: joblib reuses workers for equal `initargs`
_HOOKS = PostImportHooks(
    {
        "sklearn.svm": _patch_svm,
        "multiprocessing.util": _patch_multiprocessing,
        "joblib.parallel": _patch_joblib,
    }
)
