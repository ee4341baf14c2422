"""Gives scikit-build-core the run-time requirements: a binding loads only in the torch that it was built for."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any


def dynamic_metadata(field: str, settings: dict[str, Any], project: Any = None) -> list[str]:
    folder = os.environ.get("TORCHWICK_OTHER_TORCHES")
    others = [each.parent.name for each in Path(folder).glob("*/torch")] if folder else []
    minors = sorted(int(each.split(".")[1]) for each in (version("torch"), *others))
    return [f"torch>=2.{minors[0]},<2.{minors[-1] + 1}", "wgpu==0.32.0", "numpy", "filelock"]
