"""Run a program as `python` would, with widemargin's estimators in `sklearn.svm`."""

# pathlib would normalise `__file__`, and every module imported here shadows one of the program's.
# ruff: noqa: PTH100, PTH109, PTH110, PTH118, PTH120, PTH123

import builtins
import io
import os
import pkgutil
import runpy
import sys
from importlib import machinery
from types import ModuleType, TracebackType
from typing import Any, NoReturn

from widemargin.patching import patch_sklearn

USAGE = "usage: python -m widemargin.run (script | -m module | -c code) [arguments ...]"


def main() -> None:
    arguments = sys.argv[1:]
    patch_sklearn()
    try:
        match arguments:
            case ["-h" | "--help", *_]:
                print(USAGE)
            case ["-m", module_name, *program_arguments]:
                sys.argv = ["-m", *program_arguments]
                _run_module(module_name)
            case ["-c", source, *program_arguments]:
                sys.argv = ["-c", *program_arguments]
                _run_command(source)
            case [path, *_] if not path.startswith("-"):
                sys.argv = arguments
                _run_path(path)
            case _:
                _exit_with_error("expected a script, -m module or -c code")
    except (Exception, KeyboardInterrupt) as error:
        _hide_runner_frames(error.__traceback__)
        raise


def _run_module(module_name: str) -> None:
    _set_program_directory(os.getcwd())
    _create_main_namespace()
    runpy._run_module_as_main(module_name)  # type: ignore[attr-defined]


def _run_command(source: str) -> None:
    _set_program_directory("")
    exec(compile(source, "<string>", "exec"), _create_main_namespace())


def _run_path(path: str) -> None:
    """`runpy.run_path` would change `__file__` or `sys.argv[0]`, and remove `__main__` before
    threads and exit handlers end."""
    if not os.path.exists(path):
        _exit_with_error(f"{path} does not exist")
    # As in CPython, only Windows normalises the path.
    is_normalized = os.name == "nt" or path == os.curdir
    path = os.path.abspath(path) if is_normalized else os.path.join(os.getcwd(), path)
    namespace = _create_main_namespace()
    if pkgutil.get_importer(path) is not None:  # a directory or zip file with a __main__.py
        sys.path[: not sys.flags.safe_path] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    _set_program_directory(os.path.dirname(os.path.realpath(path)))
    with open(path, "rb") as stream:
        content = stream.read()
    code = pkgutil.read_code(io.BytesIO(content))  # None unless it is a .pyc file
    loader_class = machinery.SourcelessFileLoader if code else machinery.SourceFileLoader
    namespace.update(__file__=path, __cached__=None, __loader__=loader_class("__main__", path))
    exec(code or compile(content, path, "exec"), namespace)


def _set_program_directory(directory: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = directory


def _create_main_namespace() -> dict[str, Any]:
    """Replace `__main__` with an empty module, as the interpreter creates it."""
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __loader__=machinery.BuiltinImporter)
    if sys.version_info < (3, 14):
        module.__annotations__ = {}
    return vars(module)


def _hide_runner_frames(traceback: TracebackType | None) -> None:
    """Make `sys.excepthook` get only the program's frames. The interpreter still handles the
    exception, so the exit status is the usual one."""
    while traceback is not None and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    excepthook = sys.excepthook

    def report_error(error_type: type[BaseException], error: BaseException, _: Any) -> None:
        sys.excepthook = excepthook
        excepthook(error_type, error.with_traceback(traceback), traceback)

    sys.excepthook = report_error


def _exit_with_error(message: str) -> NoReturn:
    print(f"{USAGE}\nerror: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main()
