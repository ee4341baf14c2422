"""Fetches the torch versions that a wheel serves, but for the installed one, without their dependencies."""

import argparse
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.metadata import version
from pathlib import Path

_VERSIONS = ("2.14", "2.15", "2.16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for wanted in _VERSIONS:
        # One that was fetched for another Python is replaced.
        is_there = (folder / wanted / "torch" / f"_C{EXTENSION_SUFFIXES[0]}").exists()
        if not (is_there or version("torch").startswith(f"{wanted}.")):
            install = ["install", "-q", "--upgrade", "--no-deps", "--no-compile", "--target", str(folder / wanted)]
            subprocess.run([sys.executable, "-m", "pip", *install, f"torch=={wanted}.*"], check=True)


if __name__ == "__main__":
    main()
