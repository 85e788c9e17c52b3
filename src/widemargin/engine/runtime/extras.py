"""Imports of optional dependencies, with an error that names the extra to install."""

import importlib
from typing import Any


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, from the {extra} extra. In a clone of "
            f'widemargin, run: pip install ".[{extra}]"'
        ) from error
