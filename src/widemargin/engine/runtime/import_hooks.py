"""Callbacks that run right after a module is imported, without importing it early."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]


class PostImportHooks:
    """A finder for `sys.meta_path`. `callbacks` is keyed by module name."""

    def __init__(self, callbacks: dict[str, Callback]) -> None:
        self._callbacks = callbacks

    def install(self) -> None:
        """Modules that are already imported get their callbacks at once."""
        if self in sys.meta_path:
            return
        imported_names = [name for name in self._callbacks if sys.modules.get(name)]
        sys.meta_path.insert(0, self)
        for name in imported_names:
            self._callbacks[name](sys.modules[name])

    def uninstall(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._callbacks:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            # Python 3.11 still allows finders that have only `find_module`.
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _CallbackLoader(spec.loader, self._callbacks[name])
                return spec
        return None


class _CallbackLoader:
    def __init__(self, loader: Any, callback: Callback) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)
