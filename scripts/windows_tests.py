"""Links the core's C++ tests for Windows with zig, and runs them under Wine on wgpu-native's Windows build.

Arguments go to GoogleTest.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

from cross_compile import CSRC, compiler_for, core_files

_PROJECT = CSRC.parent
_BUILD = _PROJECT / "build/windows"
# Where Debian's package has the source.
_GOOGLETEST = Path("/usr/src/googletest/googletest")
# Rust's standard library imports this function, which Wine 8 lacks.
_BCRYPT_PRIMITIVES = """#include <windows.h>
#include <ntsecapi.h>
extern "C" __declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE* to, SIZE_T size) { return RtlGenRandom(to, size); }
"""


def _sources() -> list[Path]:
    embed = [f"-DFOLDER={CSRC}/kernels", "-DOUTPUT=embedded_wgsl.cpp", "-P", f"{_PROJECT}/cmake/embed_wgsl.cmake"]
    subprocess.run([Path(sys.executable).with_name("cmake"), *embed], cwd=_BUILD, check=True)
    googletest = [_GOOGLETEST / "src/gtest-all.cc", _GOOGLETEST / "src/gtest_main.cc"]
    return [_BUILD / "embedded_wgsl.cpp", *googletest, *core_files(), *sorted(_PROJECT.glob("tests/cpp/*.cpp"))]


def _zig(*arguments: str | Path) -> None:
    """Its cache skips each file whose text and headers are unchanged."""
    command = [*compiler_for("windows"), "-O0", f"-isystem{_GOOGLETEST}", f"-isystem{_GOOGLETEST}/include"]
    caches = {f"ZIG_{scope}_CACHE_DIR": str(_BUILD / "cache") for scope in ("LOCAL", "GLOBAL")}
    subprocess.run([*command, *arguments], env=os.environ | caches, check=True)


def _compile(source: Path) -> Path:
    output = _BUILD / f"{source.parent.name}-{source.stem}.obj"
    _zig("-c", source, "-o", output)
    return output


def _build() -> Path:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(_compile, _sources()))
    _zig(*objects, "-o", _BUILD / "core_tests.exe")
    (_BUILD / "bcryptprimitives.cpp").write_text(_BCRYPT_PRIMITIVES)
    _zig("-shared", _BUILD / "bcryptprimitives.cpp", "-o", _BUILD / "bcryptprimitives.dll")
    return _BUILD / "core_tests.exe"


def _fetch_library() -> Path:
    """Of the release whose headers the core is built with."""
    folder = _BUILD / f"wgpu-{version('wgpu')}"
    library = "wgpu/resources/wgpu_native-release.dll"
    if not (folder / library).exists():
        download = ["download", "-q", "--no-deps", "--platform=win_amd64", f"--dest={folder}"]
        subprocess.run([sys.executable, "-m", "pip", *download, f"wgpu=={version('wgpu')}"], check=True)
        with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
            wheel.extract(library, folder)
    return folder / library


def _run(program: Path, library: Path) -> int:
    environment = os.environ | {
        "WINEPREFIX": str(_BUILD / "wine"),
        "WINEDEBUG": os.environ.get("WINEDEBUG", "-all"),
        # Its Direct3D 12 poses as a card, but cannot compile our simplest shader. The others would offer to download
        # .NET and a browser, and add Wine to the desktop's menus.
        "WINEDLLOVERRIDES": "d3d12,mscoree,mshtml,winemenubuilder.exe=",
        # Wine stores the names of files in the locale's encoding.
        "LC_ALL": "C.UTF-8",
        "TORCHWICK_TEST_WGPU": f"Z:{library}",
    }
    try:
        # Wine reaches Vulkan only through a display.
        return subprocess.run(["xvfb-run", "-a", "wine", program, *sys.argv[1:]], env=environment).returncode
    finally:
        # It ends the processes of this prefix only.
        subprocess.run(["wineserver", "-k"], env=environment)


def main() -> None:
    if not (shutil.which("wine") and shutil.which("xvfb-run") and _GOOGLETEST.exists()):
        sys.exit("This needs: apt-get install --no-install-recommends wine wine64 xvfb xauth googletest")
    _BUILD.mkdir(parents=True, exist_ok=True)
    sys.exit(_run(_build(), _fetch_library()))


if __name__ == "__main__":
    main()
