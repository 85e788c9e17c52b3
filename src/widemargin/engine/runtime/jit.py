"""The decorators through which all functions are compiled.

Compiled functions release the GIL and cannot allocate: their state and scratch space are the
caller's arrays. That keeps them quick to compile and free of reference counting. Functions that
Python calls return only numbers or plain tuples, because Numba builds any other value with Python
code, in which a pending Ctrl-C crashes the process.
"""

import functools
import inspect
import pkgutil
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import overload, overload_method, register_jitable

from widemargin.engine.runtime.compile_cache import CheckedCache
from widemargin.engine.runtime.compiling import PACKAGE_PREFIX

Function = TypeVar("Function", bound=Callable[..., Any])
TupleClass = TypeVar("TupleClass", bound=type)

_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
    # If unset, the flags would be inherited from whichever caller was compiled first.
    "fastmath": False,
}
_REDUCTION_OPTIONS = _OPTIONS | {"fastmath": {"reassoc", "nnan", "nsz", "contract"}}

ENTRY_POINTS: list[Any] = []  # of the modules imported so far

# Casts to intp. Without the cast, Numba would compile a specialization for each literal argument.
as_index = cast(Callable[[Any], int], numba.intp)


def jit(function: Function) -> Function:
    """Compile a function that Python calls, and cache the result on disk where possible."""
    return _compile_with_cache(function, _OPTIONS)


def jit_reductions(function: Function) -> Function:
    """As `jit`, but sums, minima and maxima may be vectorized. Their order is fixed at compile
    time, so results are reproducible. Infinities are supported, but NaN is not."""
    return _compile_with_cache(function, _REDUCTION_OPTIONS)


def _compile_with_cache(function: Function, options: dict[str, Any]) -> Function:
    compiled = numba.njit(**options)(function)
    compiled._cache = CheckedCache(function, _compute_source_checksum(function.__module__))
    ENTRY_POINTS.append(compiled)
    return cast(Function, compiled)


def jit_internal(function: Function) -> Function:
    """Compile a function that only compiled code calls; it is cached inside its callers."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def jit_internal_reductions(function: Function) -> Function:
    """As `jit_internal`, with the fastmath flags of `jit_reductions`."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, **_REDUCTION_OPTIONS)(function))


def jitable(function: Function) -> Function:
    """Keep a plain Python function, and make it callable from compiled code too."""
    return cast(Function, register_jitable(**_OPTIONS)(function))


def compile_methods(tuple_class: TupleClass) -> TupleClass:
    """Let compiled code call the public methods of a named tuple."""
    for name, method in vars(tuple_class).items():
        if inspect.isfunction(method) and not name.startswith("_"):
            register = overload_method(
                numba.types.NamedTuple, name, jit_options=_OPTIONS, strict=False
            )
            register(_make_overload_selector(tuple_class, method))
    return tuple_class


def register_variant(
    generic: Callable[..., Any], tuple_class: type
) -> Callable[[Function], Function]:
    """Register the compiled implementation of `generic` for a first argument of the named tuple
    `tuple_class`. It has the fastmath flags of `jit_reductions`."""

    def register_overload(function: Function) -> Function:
        options = _REDUCTION_OPTIONS | {"forceinline": True}
        overload(generic, jit_options=options, strict=False)(
            _make_overload_selector(tuple_class, function)
        )
        return function

    return register_overload


def _make_overload_selector(tuple_class: type, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def select_implementation(first_type: Any, *_: Any) -> Any:
        return function if getattr(first_type, "instance_class", None) is tuple_class else None

    return select_implementation


@functools.cache
def _compute_source_checksum(module_name: str) -> int:
    """Return a checksum of a module and, recursively, of the package modules that it imports."""
    module = sys.modules[module_name]
    origins = {
        value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        for value in vars(module).values()
    }
    imported = sorted(
        origin for origin in origins - {module_name} if origin and origin.startswith(PACKAGE_PREFIX)
    )
    # Also works in a zip file.
    source = pkgutil.get_data(module_name, Path(inspect.getfile(module)).name) or b""
    return zlib.crc32(source + repr([_compute_source_checksum(name) for name in imported]).encode())
