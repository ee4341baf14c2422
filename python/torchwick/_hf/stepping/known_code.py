"""Whose code is running. Only that of some libraries is known to suit a step that is recorded once and run often."""

import inspect
import sys
from typing import Any

# Their forward passes read nothing but their modules, and give the same results however a prompt is cut into chunks.
KNOWN_PACKAGES = sys.stdlib_module_names | {
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "huggingface_hub",
    "kernels",
    "torchwick",
}


def is_known_module(name: str) -> bool:
    return name.partition(".")[0] in KNOWN_PACKAGES


def calling_module() -> str:
    """The module whose code called the function that asks."""
    return str(sys._getframe(2).f_globals.get("__name__", ""))


def calling_object() -> Any:
    """The object whose method called the function that asks, or None."""
    return sys._getframe(2).f_locals.get("self")


def _modules_of(function: Any) -> list[str]:
    """Of its code and of what that decorates. Decorators copy `__module__`, so the globals decide."""
    layers = (getattr(function, "__func__", function), inspect.unwrap(function))
    return [getattr(each, "__globals__", {}).get("__name__", type(each).__module__) for each in layers]


def is_known(function: Any) -> bool:
    return all(map(is_known_module, _modules_of(function)))


def is_transformers_own(function: Any) -> bool:
    return all(name.startswith("transformers.") for name in _modules_of(function))
