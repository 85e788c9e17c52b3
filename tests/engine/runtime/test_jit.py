import errno
import gc
import importlib
import os
import pkgutil
import tempfile
import threading
import typing
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest
from numba.core.dispatcher import Dispatcher

import widemargin
from widemargin.engine.runtime import compile_cache
from widemargin.engine.runtime.compiling import track_compilation
from widemargin.engine.runtime.jit import jit, jit_internal, jit_reductions
from widemargin.engine.runtime.lazy import lazy_property


def double_number(number):
    return 2 * number


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    # This module is not in `sys.modules`, where the source would be looked up.
    monkeypatch.setattr("widemargin.engine.runtime.jit._compute_source_checksum", lambda module: 0)


def count_compilations(number):
    compiled = jit(double_number)
    assert compiled(number) == 2 * number
    return sum(compiled.stats.cache_misses.values())


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other_content: b"",
        lambda content, other_content: content[: len(content) // 2],
        lambda content, other_content: content.replace(b"\x7fELF", b"\x7fELG")[:-1] + b"!",
        lambda content, other_content: other_content,
    ],
    ids=["empty", "truncated", "altered", "swapped"],
)
def test_damaged_cache_entry_is_recompiled_once(tmp_path, damage):
    assert [count_compilations(number) for number in (3, 0.25, 3, 0.25)] == [1, 1, 0, 0]
    entries = list(tmp_path.rglob("*.nbc"))
    contents = [entry.read_bytes() for entry in entries]
    for entry, content, other_content in zip(entries, contents, contents[::-1], strict=True):
        entry.write_bytes(damage(content, other_content))
    assert [count_compilations(number) for number in (3, 0.25, 3, 0.25)] == [1, 1, 0, 0]


@pytest.mark.parametrize("is_enabled", [False, True])
def test_compilation_restores_garbage_collector_state(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    with track_compilation():
        assert not gc.isenabled()
    was_enabled = gc.isenabled()
    gc.enable()
    assert was_enabled == is_enabled


def test_source_change_replaces_cache_entry(tmp_path, monkeypatch):
    count_compilations(3)
    monkeypatch.setattr("widemargin.engine.runtime.jit._compute_source_checksum", lambda module: 1)
    assert count_compilations(3) == 1
    assert len(list(tmp_path.rglob("*.nbc"))) == 1


def deny_file_creation(monkeypatch, directory):
    """Mock a Windows ACL: creating a file fails, though `os.access` reports write permission.
    Return the list of denied paths."""
    denied_paths, os_open = [], os.open

    def open_unless_denied(path, *args, **kwargs):
        if not Path(path).is_relative_to(directory):
            return os_open(path, *args, **kwargs)
        denied_paths.append(path)
        assert len(denied_paths) < 100, "PermissionError is being retried"
        raise PermissionError(errno.EACCES, "Access is denied", path)

    monkeypatch.setattr(os, "open", open_unless_denied)
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(tempfile, "TemporaryFile", tempfile.NamedTemporaryFile)
    return denied_paths


def test_cache_is_read_from_read_only_directory(tmp_path, monkeypatch):
    count_compilations(3)
    deny_file_creation(monkeypatch, tmp_path)
    assert [count_compilations(number) for number in (3, 0.25, 0.25)] == [0, 1, 1]


def test_read_only_cache_directory_is_skipped_after_one_attempt(tmp_path, monkeypatch):
    read_only, writable = tmp_path / "read_only", tmp_path / "writable"
    monkeypatch.setattr(compile_cache, "get_cache_directories", lambda: [read_only, writable])
    denied_paths = deny_file_creation(monkeypatch, read_only)
    assert compile_cache.find_writable_directory() == writable
    assert len(denied_paths) == 1
    assert not list(writable.iterdir())


def test_cache_entry_for_other_processor_is_not_loaded(monkeypatch):
    count_compilations(3)
    monkeypatch.setattr("numba.core.codegen.CPUCodegen.magic_tuple", lambda self: ("other",))
    assert count_compilations(3) == 1


@jit_internal
def add_and_subtract(small, large):
    return (small + large) - large


def test_internal_function_does_not_inherit_fastmath_from_first_caller():
    @jit_reductions
    def call_with_fastmath(small, large):
        return add_and_subtract(small, large)

    @jit
    def call_without_fastmath(small, large):
        return add_and_subtract(small, large)

    call_with_fastmath(1.0, 1e30)
    assert call_without_fastmath(1.0, 1e30) == 0


def is_primitive_or_plain_tuple(annotation):
    if typing.get_origin(annotation) is tuple:
        return all(map(is_primitive_or_plain_tuple, typing.get_args(annotation)))
    return annotation in (type(None), bool, int, float)


def test_entry_points_return_only_numbers_and_plain_tuples():
    """Numba builds any other value with Python code, where a pending Ctrl-C crashes the process."""
    names = [module.name for module in pkgutil.walk_packages(widemargin.__path__, "widemargin.")]
    return_types = {
        value.py_func: typing.get_type_hints(value.py_func)["return"]
        for name in names
        if not name.endswith("__main__")
        for value in vars(importlib.import_module(name)).values()
        if isinstance(value, Dispatcher) and not value.targetoptions.get("no_cpython_wrapper")
    }
    assert len(return_types) > 20
    assert not [
        function
        for function, annotation in return_types.items()
        if not is_primitive_or_plain_tuple(annotation)
    ]


def test_lazy_property_takes_no_lock_and_stores_one_value():
    barrier = threading.Barrier(2, timeout=30)

    class Owner:
        @lazy_property
        def value(self):
            barrier.wait()
            return object()

    owner = Owner()
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(getattr, [owner] * 2, ["value"] * 2)
    assert first is second is owner.value
