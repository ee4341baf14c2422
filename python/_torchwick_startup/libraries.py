"""Finds the WebGPU libraries that are installed. The extension chooses between them."""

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
    "dawn": (
        "litert-lm-api",
        "0.18.1",
        {"linux": "litert_lm/liblitert-lm.so", "darwin": "litert_lm/liblitert-lm.dylib"},
    ),
}


def _find(name: str) -> Path | None:
    """Without importing the package, which would take longer than all of this one."""
    package, version, files = _PACKAGES[name]
    installed = next(iter(metadata.distributions(name=package)), None)
    if sys.platform not in files or installed is None or installed.version != version:
        return None
    return Path(str(installed.locate_file(files[sys.platform])))


def find_libraries() -> tuple[str, Path | None, Path | None]:
    """The name that TORCHWICK_WEBGPU_LIBRARY gives, if any, and the files of wgpu-native and Dawn."""
    asked_for = os.environ.get("TORCHWICK_WEBGPU_LIBRARY", "")
    needed = asked_for or "wgpu"
    if needed not in _PACKAGES:
        raise ImportError(f'TORCHWICK_WEBGPU_LIBRARY is "{needed}"; set it to "wgpu" or "dawn"')
    package, version, files = _PACKAGES[needed]
    if sys.platform not in files:
        raise ImportError(f"torchwick cannot use the {needed} library on {sys.platform}")
    found = {name: _find(name) for name in _PACKAGES}
    if found[needed] is None:
        raise ImportError(f"torchwick needs the {needed} library; run: pip install {package}=={version}")
    return asked_for, found["wgpu"], found["dawn"]
