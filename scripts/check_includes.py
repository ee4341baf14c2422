"""Checks that each folder of csrc includes only the layers that docs/architecture.md allows it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

MAY_USE = {
    "base": set(),
    "ir": set(),
    "plan": {"ir"},
    "kernels": {"ir", "plan"},
    "compiler": {"ir", "plan", "kernels"},
    "gpu": {"webgpu.h"},
    "runtime": {"ir", "plan", "gpu"},
    "engine": {"ir", "plan", "kernels", "compiler", "runtime"},
    "torch": {"ir", "runtime", "engine", "libtorch"},
}


def layer_of(header: str, quoted: bool) -> str:
    if header.endswith(("webgpu.h", "wgpu.h")):
        return "webgpu.h"
    folder = header.split("/")[0]
    if quoted:
        return folder
    return "libtorch" if folder in ("ATen", "c10", "torch", "pybind11") else "base"


def violations(root: Path) -> Iterator[str]:
    for path in sorted([*root.rglob("*.h"), *root.rglob("*.cpp")]):
        own = path.relative_to(root).parts[0]
        for opening, header in re.findall(r'^#\s*include\s*([<"])(.+?)[>"]', path.read_text(), re.MULTILINE):
            if layer_of(header, opening == '"') not in {own, "base", *MAY_USE[own]}:
                yield f"{path}: {own} may not include {header}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).parent.parent / "csrc")) or None)
