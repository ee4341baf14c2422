import os

os.environ.setdefault("TORCHWICK_CHECKS", "1")

import pytest
import torch
import torchwick  # noqa: F401 - registers the device beside CUDA too.
from torchwick._extension import native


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


@pytest.fixture(params=["gpu-kernels", "software-kernels"])
def kernels(request):
    """Runs a test with each family of kernel variants, whatever the adapter."""
    native.tune_for_software(request.param == "software-kernels")
    yield
    native.tune_for_software(torch.webgpu.get_device_properties().kind == "software")


@pytest.fixture
def gpu_kernels():
    native.tune_for_software(False)
    yield
    native.tune_for_software(torch.webgpu.get_device_properties().kind == "software")


@pytest.fixture(scope="session")
def checkpoint():
    """A small trained chat model. TORCHWICK_TEST_MODEL names another, such as Qwen/Qwen2.5-0.5B-Instruct."""
    return os.environ.get("TORCHWICK_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
