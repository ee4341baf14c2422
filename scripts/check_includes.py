"""Checks that each folder of csrc, and each Python layer, uses only those that docs/architecture.md allows it."""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

MAY_INCLUDE = {
    "base": set(),
    "ir": set(),
    "plan": {"ir"},
    "kernels": {"ir", "plan"},
    "compiler": {"ir", "plan", "kernels"},
    "gpu": {"webgpu.h"},
    "runtime": {"ir", "plan", "gpu"},
    "engine": {"ir", "plan", "kernels", "compiler", "runtime"},
    "weights": {"ir", "plan", "runtime"},
    "generate": {"runtime", "weights"},
    "python": {"ir", "plan", "runtime", "generate", "pybind11"},
    "torch": {"ir", "plan", "runtime", "weights", "engine", "pybind11", "libtorch"},
}
# Any file may import what has no row here: the device, its ops and other libraries. Those import no row in turn.
MAY_IMPORT = {
    "transformers": set(),
    "vllm": set(),
    "_compiler": set(),
    "_decoding": set(),
    "_weights": {"transformers"},
    "_hf": {"_decoding", "_weights", "transformers"},
    "_vllm": {"_decoding", "_hf", "_weights", "_patches", "transformers", "vllm"},
    "_patches": {"_compiler", "_decoding", "_weights", "_hf", "_training", "transformers"},
    "_training": {"_compiler", "_weights", "_hf", "transformers"},
    "_export": {"_decoding", "_weights", "_hf"},
    "_cli": {"_decoding", "_weights", "_hf", "_training", "_export", "transformers", "vllm"},
}
# These are where users and torch come in.
ENTRANCES = {"__init__.py", "_registration.py", "vllm.py"}


def layer_of(header: str, quoted: bool) -> str:
    if header.endswith(("webgpu.h", "wgpu.h", "dawn_extensions.h")):
        return "webgpu.h"
    folder = header.split("/")[0]
    if quoted or folder == "pybind11":
        return folder
    return "libtorch" if folder in ("ATen", "c10", "torch") else "base"


def wrong_includes(root: Path) -> Iterator[str]:
    for path in sorted([*root.rglob("*.h"), *root.rglob("*.cpp")]):
        own = path.relative_to(root).parts[0]
        for opening, header in re.findall(r'^#\s*include\s*([<"])(.+?)[>"]', path.read_text(), re.MULTILINE):
            if layer_of(header, opening == '"') not in {own, "base", *MAY_INCLUDE[own]}:
                yield f"{path}: {own} may not include {header}"


def imported_names(path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def wrong_imports(root: Path) -> Iterator[str]:
    for path in sorted(root.rglob("*.py")):
        own = path.relative_to(root).parts[0]
        for name in () if own in ENTRANCES else imported_names(path):
            layer = name.removeprefix("torchwick.").split(".")[0]
            if layer in MAY_IMPORT and layer not in {own, *MAY_IMPORT.get(own, ())}:
                yield f"{path}: {own} may not import {name}"


if __name__ == "__main__":
    project = Path(__file__).parent.parent
    sys.exit("\n".join([*wrong_includes(project / "csrc"), *wrong_imports(project / "python/torchwick")]) or None)
