"""Behaviour that needs a separate process: signals, forks, terminals and the disk cache."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import widemargin

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, fork and terminals")


def run_python(code, **options):
    # A shell makes its background jobs ignore SIGINT, and their children inherit that.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + code
    return subprocess.run(
        [sys.executable, "-c", code], text=True, stdout=subprocess.PIPE, timeout=100, **options
    )


@posix_only
def test_sigint_cancels_fit_and_forked_child_can_fit():
    code = """
import os, signal, threading, numpy as np, widemargin
rng = np.random.default_rng(0)
X, y = rng.normal(size=(200_000, 8)), rng.integers(0, 3, 200_000)
model = widemargin.SVC(n_jobs=2).fit(X[:5000], y[:5000])
before = model.dual_coef_
threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    model.set_params(C=1e6).fit(X, y)
except KeyboardInterrupt:
    print("kept", model.dual_coef_ is before, flush=True)
if os.fork() == 0:
    again = widemargin.SVC(n_jobs=2).fit(X[:5000], y[:5000])
    print("child", np.array_equal(again.dual_coef_, before), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(code).stdout.split() == ["kept", "True", "child", "True"]


COMPILE_SCRIPT = """
import numpy as np
from widemargin.engine.kernels.compression import compress
print(compress(np.eye(2), None)[2].sum())
"""


@posix_only
def test_compile_notice_is_printed_only_on_first_use(tmp_path):
    environment, outputs = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, []
    for _ in range(2):
        reader, terminal = os.openpty()
        run_python(COMPILE_SCRIPT, env=environment, stderr=terminal)
        os.write(terminal, b"end")
        outputs.append(os.read(reader, 1000))
        os.close(reader), os.close(terminal)
    assert b"compiling" in outputs[0]
    assert outputs[1] == b"end"


@posix_only
def test_sigint_during_compilation_is_delivered(tmp_path):
    interrupt_llvm = """
import signal
from numba.core.codegen import CPUCodeLibrary
compiled = CPUCodeLibrary._object_compiled_hook.__func__
def hook(cls, module, code):
    if "append_nonzeros" in module.name and not sent:
        sent.append(1)
        signal.raise_signal(signal.SIGINT)
    compiled(cls, module, code)
CPUCodeLibrary._object_compiled_hook, sent = classmethod(hook), []
try:
    exec(program)
except KeyboardInterrupt:
    print("interrupted")
    exec(program)
"""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    result = run_python(f"program = {COMPILE_SCRIPT!r}" + interrupt_llvm, env=environment)
    assert result.stdout == "interrupted\n2.0\n"


def test_compilation_works_without_writable_cache():
    forbid_writing = """
import numba
numba.config.CACHE_DIR = __import__("os").devnull
"""
    assert run_python(forbid_writing + COMPILE_SCRIPT).stdout == "2.0\n"


def test_compilation_works_from_zip_import(tmp_path):
    package = Path(widemargin.__file__).parent
    with zipfile.ZipFile(archive := tmp_path / "library.zip", "w") as zipped:
        for source in package.rglob("*.py"):
            zipped.write(source, source.relative_to(package.parent))
    environment = os.environ | {"PYTHONPATH": str(archive), "NUMBA_CACHE_DIR": str(tmp_path)}
    code = (
        COMPILE_SCRIPT
        + "print(compress.__code__.co_filename.startswith(__import__('sys').path[1]))"
    )
    assert run_python(code, env=environment).stdout == "2.0\nTrue\n"
    assert list(tmp_path.rglob("*.nbc"))


@posix_only
def test_full_disk_raises_no_error_and_leaves_no_cache_file(tmp_path):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"
    result = run_python(
        limit_file_size + COMPILE_SCRIPT, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    )
    assert result.stdout == "2.0\n"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@posix_only
def test_child_forked_during_compilation_can_compile():
    code = f"""
import os, threading
from numba.core.compiler_lock import global_compiler_lock
import widemargin.engine.kernels.compression
holding, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)
def hold_compiler_lock():
    with global_compiler_lock:
        holding.set()
        forking.wait()
        sum(range(10**6))
threading.Thread(target=hold_compiler_lock).start()
holding.wait()
if not os.fork():
    signal.alarm(60)
    exec({COMPILE_SCRIPT!r})
else:
    os.wait()
"""
    assert run_python(code).stdout == "2.0\n"


def test_cli_import_does_not_load_numpy_numba_or_pandas():
    code = "import sys, widemargin.cli.main; print({'numpy', 'numba', 'pandas'} & set(sys.modules))"
    assert run_python(code).stdout == "set()\n"


def test_load_and_predict_skip_unneeded_imports(tmp_path):
    (data := tmp_path / "data").write_text("0 1:0\n1 1:1\n")
    widemargin.save(widemargin.SVC().fit([[0], [1]], [0, 1]), model := tmp_path / "model.wm")
    code = f"""
import sys, widemargin
widemargin.load({str(model)!r})
print(*[name for name in ("tables", "tuning") if "widemargin." + name in sys.modules])
from widemargin.cli.main import app
app(["predict", {str(model)!r}, {str(data)!r}], standalone_mode=False)
heavy = {{"dask", "matplotlib", "onnx", "sklearn.metrics", "sklearn.svm"}}
print(*heavy & set(sys.modules))
"""
    assert run_python(code).stdout.split() == ["prediction", "0", "1"]
