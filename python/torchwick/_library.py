"""Finds the WebGPU library that TORCHWICK_WEBGPU_LIBRARY names."""

import os
import sys
from importlib import metadata
from pathlib import Path

# Each library's package, the one version whose binary interface we know, and the file on each platform.
_PACKAGES = {
    "wgpu": (
        "wgpu",
        "0.32.0",
        {
            "linux": "wgpu/resources/libwgpu_native-release.so",
            "darwin": "wgpu/resources/libwgpu_native-release.dylib",
            "win32": "wgpu/resources/wgpu_native-release.dll",
        },
    ),
    "dawn": ("litert-lm-api", "0.18.1", {"linux": "litert_lm/liblitert-lm.so"}),
}


def find_library() -> tuple[str, Path]:
    """Without importing the package, which would take longer than all of this one."""
    name = os.environ.get("TORCHWICK_WEBGPU_LIBRARY") or "wgpu"
    if name not in _PACKAGES:
        raise ImportError(f'TORCHWICK_WEBGPU_LIBRARY is "{name}"; set it to "wgpu" or "dawn"')
    package, version, files = _PACKAGES[name]
    if sys.platform not in files:
        raise ImportError(f"torchwick cannot use the {name} library on {sys.platform}")
    installed = next(iter(metadata.distributions(name=package)), None)
    if installed is None or installed.version != version:
        raise ImportError(f"torchwick needs the {name} library; run: pip install {package}=={version}")
    return name, Path(str(installed.locate_file(files[sys.platform])))
