import fnmatch
import gc
import io
import os
import sys
from pathlib import Path

# Child processes import the tests' helpers too.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
# Tests of the cache of plans turn it on.
os.environ["TORCHWICK_PLAN_CACHE"] = "0"
if sys.platform == "linux":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import pytest
import torch
import torchwick  # noqa: F401 - registers the device beside CUDA too.
from _torchwick_startup.command import main

from tests.support.kernel_choice import gpu_profile, kernel_settings


def pytest_configure(config):
    """No fault hides behind transformers' loop, or behind a patch that no longer applies."""
    config.addinivalue_line("filterwarnings", "error::torchwick.SlowLoopWarning")
    config.addinivalue_line("filterwarnings", "error:torchwick could not patch")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if (quick := item.get_closest_marker("slow_except")) and not any(
            fnmatch.fnmatchcase(item.callspec.id, pattern) for pattern in quick.args
        ):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Each full collection would otherwise go through all that has been imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    """No test falls back to the CPU unless it says so."""
    monkeypatch.setenv("TORCHWICK_STRICT", "1")
    torch.manual_seed(0)
    torch.webgpu.reset_stats()
    yield
    torch.compiler.reset()


@pytest.fixture
def allow_fallback(monkeypatch):
    monkeypatch.delenv("TORCHWICK_STRICT")


@pytest.fixture
def configure():
    """Picks kernels as if the process had started with these variables, such as SAFE="math"."""
    with kernel_settings() as change:
        yield change


@pytest.fixture(params=["gpu-kernels", "software-kernels"])
def kernels(request, configure):
    """Runs a test with each family of kernel variants, whatever the adapter."""
    configure(PROFILE="software" if request.param == "software-kernels" else gpu_profile())


@pytest.fixture
def gpu_kernels(configure):
    configure(PROFILE=gpu_profile())


@pytest.fixture(scope="session")
def checkpoint():
    """A small trained chat model. TORCHWICK_TEST_MODEL names another, such as Qwen/Qwen2.5-0.5B-Instruct."""
    return os.environ.get("TORCHWICK_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `torchwick` in this process, and returns what it printed."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["torchwick", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        main()
        return capsys.readouterr()

    return run
