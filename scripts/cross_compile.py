"""Compiles csrc against another system's headers, with zig's clang. Nothing is linked or run."""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CSRC = Path(__file__).resolve().parents[1] / "csrc"
_TARGETS = {"macos": "aarch64-macos.13.0", "windows": "x86_64-windows-gnu"}
# As in the real build, these share the time that torch's headers take.
_FILES_AT_ONCE = 7
# This system's Python.h asks for these. Empty ones stand in where the target has none.
_UNIX_HEADERS = ["sys/select.h", "alloca.h"]
# It also states this system's size of a long.
_WINDOWS_PYTHON = "#include <pyconfig.h>\n#undef SIZEOF_LONG\n#define SIZEOF_LONG 4\n"


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec and spec.origin, f"{name} is not installed"
    return Path(spec.origin).parent


@functools.cache
def _generated_headers() -> Path:
    folder = CSRC.parent / "build" / "header_only"
    subprocess.run([sys.executable, CSRC.parent / "cmake" / "dawn_header.py", folder], check=True)
    return folder


def core_files() -> list[Path]:
    return [file for file in sorted(CSRC.rglob("*.cpp")) if file.relative_to(CSRC).parts[0] not in ("python", "torch")]


def compiler_for(system: str) -> list[str]:
    command = [sys.executable, "-m", "ziglang", "c++", "-target", _TARGETS[system]]
    command += ["-std=c++20", "-g0", "-fno-sanitize=all", "-Qunused-arguments"]
    command += ["-Wall", "-Wextra", "-Werror", "-Wno-nullability-completeness"]
    command += ["-DFMT_HEADER_ONLY", "-DNOMINMAX", "-DNDEBUG", f"-I{CSRC}"]
    # torch's headers expect MSVC for a DLL, so they are read as those of a static library.
    command += ["-DC10_USING_CUSTOM_GENERATED_MACROS"] if system == "windows" else []
    torch = _package("torch") / "include"
    headers = (torch, torch / "kineto", _package("wgpu") / "resources", sysconfig.get_path("include"))
    return command + [f"-isystem{folder}" for folder in (*headers, _generated_headers())]


def _compile(files: list[Path], system: str, opening: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "files.cpp")
        source.write_text(opening + "".join(f'#include "{file}"\n' for file in files))
        for header in _UNIX_HEADERS:
            Path(folder, header).parent.mkdir(exist_ok=True)
            Path(folder, header).touch()
        # Writing LLVM's own form skips the slow half of a compilation, which finds no errors.
        output = ["-c", "-emit-llvm", "-o", str(Path(folder, "out.bc"))]
        return subprocess.run([*compiler_for(system), f"-idirafter{folder}", source, *output]).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=_TARGETS)
    parser.add_argument("part", choices=["core", "torch"])
    options = parser.parse_args()

    if options.part == "torch":
        files = sorted((CSRC / "torch").rglob("*.cpp"))
        groups = [files[at : at + _FILES_AT_ONCE] for at in range(0, len(files), _FILES_AT_ONCE)]
        groups.append(sorted((CSRC / "python").glob("*.cpp")))
    else:
        groups = [[file] for file in core_files()]
    opening = _WINDOWS_PYTHON if (options.system, options.part) == ("windows", "torch") else ""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda files: _compile(files, options.system, opening), groups))
    print(f"{options.part} for {options.system}: {passed.count(False)} of {len(passed)} compilations failed")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
