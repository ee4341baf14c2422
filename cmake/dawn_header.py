"""Writes dawn_extensions.h into the given folder: what we use of Dawn beyond webgpu.h, out of wgpudawn's headers.

Those are cffi's dialect, and repeat webgpu.h, so they cannot be included whole. Where the pinned package is not
installed, as on Python 3.10, the file is empty, and the core is built without Dawn.
"""

import re
import sys
from importlib import metadata
from pathlib import Path

# Each comes after those that it needs.
_TYPES = (
    "WGPUCallback",
    "WGPUDawnTogglesDescriptor",
    "WGPUBufferHostMappedPointer",
    "WGPUSubgroupMatrixComponentType",
    "WGPUSubgroupMatrixConfig",
    "WGPUAdapterPropertiesSubgroupMatrixConfigs",
)
_CONSTANTS = (
    "WGPUSType_DawnTogglesDescriptor",
    "WGPUSType_BufferHostMappedPointer",
    "WGPUSType_AdapterPropertiesSubgroupMatrixConfigs",
    "WGPUFeatureName_ImplicitDeviceSynchronization",
    "WGPUFeatureName_HostMappedPointer",
    "WGPUFeatureName_ChromiumExperimentalSubgroupMatrix",
    "WGPUFeatureName_SubgroupSizeControl",
)
_FUNCTIONS = ("wgpuDeviceTick", "wgpuAdapterPropertiesSubgroupMatrixConfigsFreeMembers")


def _find(pattern: str, text: str) -> re.Match[str]:
    if (found := re.search(pattern, text)) is None:
        raise LookupError(f"nothing matches {pattern}")
    return found


def _header(package: metadata.Distribution) -> str:
    files = (Path(str(package.locate_file(f"wgpudawn/_lib/webgpu_{part}.h"))) for part in ("cdef", "native_extra_cdef"))
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    lines = ["#pragma once", "#include <webgpu.h>", f'#define TORCHWICK_DAWN_VERSION "{package.version}"']
    for name in _TYPES:
        lines.append(_find(rf"typedef (\w+ {name} {{[^}}]*}}|\w+ \(\*{name}\))[^;]*;", text)[0])
    for name in _CONSTANTS:
        value = _find(rf"\b{name} = (\w+)", text)[1]
        lines.append(f"constexpr auto {name} = static_cast<{name.split('_')[0]}>({value});")
    lines += [_find(rf"\w+ {name}\([^;]*;", text)[0] for name in _FUNCTIONS]
    return "\n".join(lines) + "\n"


def write_header(folder: Path) -> None:
    project = (Path(__file__).resolve().parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    pinned = _find(r"wgpudawn==([\d.]+)", project)[1]
    package, path = next(iter(metadata.distributions(name="wgpudawn")), None), folder / "dawn_extensions.h"
    text = _header(package) if package is not None and package.version == pinned else ""
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    write_header(Path(sys.argv[1]))
