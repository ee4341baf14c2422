"""`torchwick check`, and what `torchwick info` says of the choices made."""

import importlib.util

import pytest
import torch
from torchwick._cli import check
from torchwick._extension import core

from tests.support.helpers import run_python


def torchwick_command(name, first="", **environment):
    return run_python(f"{first}\nfrom _torchwick_startup.command import main; main()", name, **environment)


def test_this_adapter_passes(command):
    printed = command("check").out
    assert printed.count(" ok\n") == len(list(check.all_cases()))
    report = printed.split("```")[1]
    assert torch.webgpu.get_device_name() in report and "checks passed" in report


def test_a_planted_fault_is_caught_and_its_way_out_works():
    few_cases = """
from torchwick._cli import check
cases = [case for case in check.all_cases() if case.name in ("integers", "Q8_0 weights")]
check.all_cases = lambda: cases
"""
    fault = {"TORCHWICK_EMULATE": "flushed-subnormals,passing-probes"}
    done = torchwick_command("check", few_cases, **fault)
    assert done.returncode == 1, done.stderr
    assert "1 of 2 checks failed" in done.stdout and "They pass with TORCHWICK_SAFE=subnormals\n" in done.stdout
    assert torchwick_command("check", few_cases, **fault, TORCHWICK_SAFE="subnormals").returncode == 0


def test_info_gives_the_library_and_the_reason(command):
    assert "library: {}, because {}\n".format(*core.library_choice()) in command("info").out


@pytest.mark.skipif(not importlib.util.find_spec("wgpudawn"), reason="needs Dawn")
def test_dawn_is_the_default_only_where_it_reaches_tensor_cores():
    def library(**environment):
        variables = {"TORCHWICK_WEBGPU_LIBRARY": "", "TORCHWICK_LIMITS": "", "TORCHWICK_PROFILE": "discrete"}
        done = torchwick_command("info", **variables | environment)
        assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
        return done.stdout.split("library: ")[1].split(",")[0], "tensor cores      not used" not in done.stdout

    assert library() in [("dawn", True), ("wgpu", False)]
    assert library(TORCHWICK_WEBGPU_LIBRARY="wgpu") == library(TORCHWICK_SAFE="matrices") == ("wgpu", False)
    if "subgroup-matrices" in torch.webgpu.get_device_properties().features:
        assert library() == ("dawn", True)
