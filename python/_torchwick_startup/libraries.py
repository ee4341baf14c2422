"""Finds the WebGPU libraries that are installed. The extension chooses between them.

Neither package is imported, which would take longer than all of this one.
"""

import importlib.machinery
import importlib.util
import os
import sys
import warnings
from importlib import metadata
from pathlib import Path

from _torchwick_startup._core import is_built_with_dawn

# The one version of each whose binary interface we know.
_WGPU_VERSION = "0.32.0"
_DAWN_VERSION = "0.32.0.4"
_WGPU_FILES = {
    "linux": "wgpu/resources/libwgpu_native-release.so",
    "darwin": "wgpu/resources/libwgpu_native-release.dylib",
    "win32": "wgpu/resources/wgpu_native-release.dll",
}
_DAWN_MODULE = "wgpudawn._lib._wgpu_dawn"
# What `[dawn]` used to install.
_FORMER_DAWN = "litert-lm-api", "0.18.1"


def _installed(package: str, version: str | None = None) -> metadata.Distribution | None:
    found = next(iter(metadata.distributions(name=package)), None)
    return found if found is not None and (version is None or found.version == version) else None


def _find_wgpu() -> Path | None:
    package = _installed("wgpu", _WGPU_VERSION)
    if package is None or sys.platform not in _WGPU_FILES:
        return None
    return Path(str(package.locate_file(_WGPU_FILES[sys.platform])))


def _load_dawn() -> int:
    """The address of its `wgpuGetProcAddress`. An `ImportError` ends a sentence that starts with "Dawn"."""
    if sys.version_info < (3, 11):
        raise ImportError("needs Python 3.11 or later")
    package = _installed("wgpudawn", _DAWN_VERSION)
    install = f"run: pip install wgpudawn=={_DAWN_VERSION}"
    if package is None:
        then = "" if is_built_with_dawn() else ", and build torchwick again"
        raise ImportError(f"is not installed in the version that torchwick needs; {install}{then}")
    if not is_built_with_dawn():
        raise ImportError("was not installed when torchwick was built; build torchwick again")
    if (module := sys.modules.get(_DAWN_MODULE)) is None:
        spec = importlib.machinery.PathFinder.find_spec(_DAWN_MODULE, [str(package.locate_file("wgpudawn/_lib"))])
        if spec is None:
            raise ImportError(f"lacks its library; {install} --force-reinstall")
        try:
            module = importlib.util.module_from_spec(spec)
        except ImportError as error:
            raise ImportError(f"cannot be loaded ({error}); {install} --force-reinstall") from error
    return int(module.ffi.cast("uintptr_t", module.ffi.addressof(module.lib, "wgpuGetProcAddress")))


def find_libraries() -> tuple[str, Path | None, int, str]:
    """The name that TORCHWICK_WEBGPU_LIBRARY gives, if any; wgpu-native's file; and Dawn's address, or 0 and why."""
    asked_for = os.environ.get("TORCHWICK_WEBGPU_LIBRARY", "")
    if asked_for not in ("", "wgpu", "dawn"):
        raise ImportError(f'TORCHWICK_WEBGPU_LIBRARY is "{asked_for}"; set it to "wgpu" or "dawn"')
    wgpu = _find_wgpu()
    if wgpu is None and asked_for != "dawn":
        if sys.platform not in _WGPU_FILES:
            raise ImportError(f"torchwick cannot use the wgpu library on {sys.platform}")
        raise ImportError(f"torchwick needs the wgpu library; run: pip install wgpu=={_WGPU_VERSION}")
    if asked_for == "wgpu":
        return asked_for, wgpu, 0, "is not asked for"
    try:
        return asked_for, wgpu, _load_dawn(), ""
    except ImportError as reason:
        if asked_for:
            raise ImportError(f"torchwick needs the dawn library, which {reason}") from reason
        if _installed("wgpudawn") or _installed(*_FORMER_DAWN):
            advice = "TORCHWICK_WEBGPU_LIBRARY=wgpu does without it, and without this warning"
            warnings.warn(f"torchwick cannot reach tensor cores: Dawn {reason}. {advice}", RuntimeWarning, stacklevel=2)
        return asked_for, wgpu, 0, str(reason)
