"""Compiles csrc against another system's headers, with zig's clang. Nothing is linked or run."""

import argparse
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def _compile(files: list[Path], flags: list[str], opening: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "files.cpp")
        source.write_text(opening + "".join(f'#include "{file}"\n' for file in files))
        for header in _UNIX_HEADERS:
            Path(folder, header).parent.mkdir(exist_ok=True)
            Path(folder, header).touch()
        flags = [*flags, f"-idirafter{folder}"]
        # Writing LLVM's own form skips the slow half of a compilation, which finds no errors.
        output = ["-c", "-emit-llvm", "-o", str(Path(folder, "out.bc"))]
        command = [sys.executable, "-m", "ziglang", "c++", *flags, str(source), *output]
        return subprocess.run(command).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=_TARGETS)
    parser.add_argument("part", choices=["core", "torch"])
    options = parser.parse_args()

    csrc, torch = Path(__file__).resolve().parents[1] / "csrc", _package("torch") / "include"
    flags = ["-target", _TARGETS[options.system], "-std=c++20", "-g0", "-fno-sanitize=all", "-Qunused-arguments"]
    flags += ["-Wall", "-Wextra", "-Werror", "-Wno-nullability-completeness"]
    flags += ["-DFMT_HEADER_ONLY", "-DNOMINMAX", "-DNDEBUG", f"-I{csrc}"]
    # torch's headers expect MSVC for a DLL, so they are read as those of a static library.
    flags += ["-DC10_USING_CUSTOM_GENERATED_MACROS"] if options.system == "windows" else []
    headers = (torch, torch / "kineto", _package("wgpu") / "resources", sysconfig.get_path("include"))
    flags += [f"-isystem{folder}" for folder in headers]
    torch_files = sorted((csrc / "torch").rglob("*.cpp"))
    python_files = sorted((csrc / "python").glob("*.cpp"))
    if options.part == "torch":
        groups = [torch_files[at : at + _FILES_AT_ONCE] for at in range(0, len(torch_files), _FILES_AT_ONCE)]
        groups.append(python_files)
    else:
        groups = [[file] for file in sorted(csrc.rglob("*.cpp")) if file not in torch_files + python_files]
    opening = _WINDOWS_PYTHON if (options.system, options.part) == ("windows", "torch") else ""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda files: _compile(files, flags, opening), groups))
    print(f"{options.part} for {options.system}: {passed.count(False)} of {len(passed)} compilations failed")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
