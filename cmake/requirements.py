"""Gives scikit-build-core the run-time requirements: the extension loads only in the torch that it was built for."""

from importlib.metadata import version
from typing import Any


def dynamic_metadata(field: str, settings: dict[str, Any], project: Any = None) -> list[str]:
    major, minor = version("torch").split(".")[:2]
    return [f"torch=={major}.{minor}.*", "wgpu==0.32.0", "numpy", "filelock"]
