"""`torchwick check`."""

import argparse
import os
import platform
import sys
import time
from importlib.metadata import version

import torch

from torchwick import _device
from torchwick._cli.check_cases import Case, all_cases
from torchwick._cli.info import description
from torchwick._extension import core, native

# From the cheapest to the dearest.
_WAYS_OUT = [
    {"TORCHWICK_SAFE": "subnormals"},
    {"TORCHWICK_SAFE": "math"},
    {"TORCHWICK_SAFE": "activations"},
    {"TORCHWICK_SAFE": "matrices"},
    {"TORCHWICK_PROFILE": "narrow"},
    {"TORCHWICK_SAFE": "subgroups"},
    {"TORCHWICK_SAFE": "subnormals,math,subgroups"},
    {"TORCHWICK_SAFE": "subnormals,math", "TORCHWICK_LIMITS": "core"},
    {"TORCHWICK_SAFE": "subnormals,math", "TORCHWICK_LIMITS": "core", "TORCHWICK_PROFILE": "software"},
]


def _outcome(case: Case) -> tuple[bool, str]:
    """Whether it passed, and its columns of the table."""
    torch.manual_seed(0)
    _device.reset_stats()
    try:
        with torch.no_grad():
            error = case.run()
    except (RuntimeError, IndexError) as failure:
        return False, f"{'':18}FAILED: {' '.join(str(failure).split())[:300]}"
    passed = error <= case.allowed
    if passed and (_device.stats()["cpu_fallbacks"] or not _device.stats()["dispatches"]):
        return False, f"{'':18}FAILED: it ran on the CPU"
    return passed, f"{error:<9.1e}{case.allowed:<9.0e}{'ok' if passed else 'MISMATCH'}"


def _advice(failed: list[Case]) -> str:
    try:
        for variables in _WAYS_OUT:
            native.configure(variables)
            if all(_outcome(case)[0] for case in failed):
                if "TORCHWICK_SAFE" in variables and (already := os.environ.get("TORCHWICK_SAFE")):
                    variables = variables | {"TORCHWICK_SAFE": f"{already},{variables['TORCHWICK_SAFE']}"}
                return "They pass with " + " ".join(f"{name}={value}" for name, value in variables.items())
        native.configure({})
    except RuntimeError as error:
        print(f"torchwick: {error}", file=sys.stderr)
    other = "TORCHWICK_WEBGPU_LIBRARY=wgpu" if core.library_choice()[0] == "dawn" else "a newer driver"
    return f"No kernel setting avoids them. Try {other}, or another adapter with TORCHWICK_ADAPTER."


def check(_: argparse.Namespace) -> None:
    start = time.perf_counter()
    system = description()
    print(f"Comparing {_device.get_device_name()} with the CPU.\n\n{'':38}{'error':9}{'allowed':9}", flush=True)
    cases, failures = list(all_cases()), {}
    for case in cases:
        passed, columns = _outcome(case)
        print(row := f"{case.name:38}{columns}", flush=True)
        if not passed:
            failures[case] = row

    verdict = f"{len(failures)} of {len(cases)} checks failed" if failures else f"All {len(cases)} checks passed"
    report = [
        f"{platform.platform()}, Python {platform.python_version()}, transformers {version('transformers')}",
        *(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("TORCHWICK_")),
        system,
        f"\n{verdict}, in {time.perf_counter() - start:.0f} s.",
        *failures.values(),
    ]
    if failures:
        print("\nLooking for a setting that avoids the failures.", flush=True)
        report.append(_advice(list(failures)))
    print("\nTo paste into a report:\n\n```", *report, "```", sep="\n")
    if failures:
        sys.exit(1)
