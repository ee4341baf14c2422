"""Applies patches as their targets are imported."""

import fnmatch
import functools
import importlib.util
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]

_waiting: defaultdict[str, list[Patch]] = defaultdict(list)
# For all the modules whose names match, by the pattern's fixed start and the pattern.
_standing: list[tuple[str, str, Patch]] = []


def patches(*modules: str) -> Callable[[Patch], Patch]:
    """Marks a function that is to be called with each of these modules, once that has been imported.

    A name may hold wildcards.
    """

    def mark(patch: Patch) -> Patch:
        for module in modules:
            if "*" in module:
                _standing.append((module.partition("*")[0], module, patch))
            else:
                _waiting[module].append(patch)
        return patch

    return mark


def apply(patch: Patch, module: ModuleType) -> None:
    was_imported = "torchwick" in sys.modules
    try:
        patch(module)
    except Exception as error:  # The library must import, whatever has become of the patch's target.
        job = patch.__name__.strip("_").replace("_", " ")
        warnings.warn(f"torchwick could not patch this version of {module.__name__} to {job}: {error!r}", stacklevel=2)
    # A patch's own imports do not show that the program wants the device: see _presence.py.
    if not was_imported:
        sys.modules.pop("torchwick", None)


def apply_once_imported(patch: Patch, name: str) -> None:
    """For a patch that is chosen after `install`."""
    if name in sys.modules:
        apply(patch, sys.modules[name])
    else:
        _waiting[name].append(patch)


def _patches_for(name: str) -> list[Patch]:
    matching = [
        patch for start, pattern, patch in _standing if name.startswith(start) and fnmatch.fnmatchcase(name, pattern)
    ]
    return _waiting.get(name, []) + matching


def _apply_waiting(name: str, module: ModuleType) -> None:
    due = _patches_for(name)
    _waiting.pop(name, None)
    for patch in due:
        apply(patch, module)


class _AfterImport:
    """An import hook that lets a module load as usual, and then patches it."""

    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._searching or not _patches_for(name):
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                _apply_waiting(module.__name__, sys.modules.get(module.__name__, module))

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def install() -> None:
    sys.meta_path.insert(0, _AfterImport())
    for name in [name for name in list(sys.modules) if _patches_for(name)]:
        _apply_waiting(name, sys.modules[name])


def replace(owner: Any, name: str, replacement: Any) -> None:
    """For a module's attribute, this reaches the modules that have imported it by name too."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    if isinstance(owner, ModuleType):
        for module in list(sys.modules.values()):
            # Asking a lazy module for an attribute would load it.
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")
                if names.get(name) is original:
                    names[name] = replacement


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in the place of `owner.name`. It is called with the original, and then the call's arguments."""

    def put_in_place(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        replace(owner, name, patched)

    return put_in_place
