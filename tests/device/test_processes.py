"""What depends on how a process starts and ends."""

import ast
from importlib.resources import files

import pytest
import torch
from _torchwick_startup.libraries import find_libraries
from torchwick._extension import core, native

from tests.support.helpers import run_python

NO_DRIVER = {"VK_DRIVER_FILES": "missing.json", "VK_ICD_FILENAMES": "missing.json"}
without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="autoload leaves a CUDA machine alone")


@without_cuda
def test_autoload_opens_no_adapter_and_exit_is_clean_with_work_in_flight():
    done = run_python("""
        import torch
        torch.manual_seed(0)
        assert not torch.webgpu.is_initialized()
        x = torch.ones(256, 256, device="webgpu")
        print(torch.compile(lambda x: x.sum(), backend="webgpu")(x).item())
        for _ in range(50):
            x = x @ x
    """)
    assert (done.returncode, done.stdout) == (0, "65536.0\n"), done.stderr
    software = torch.webgpu.get_device_properties().kind == "software"
    assert done.stderr.count("software adapter") == software


def test_autoload_leaves_another_accelerator_in_place():
    done = run_python(
        """
        import torch, _torchwick_autoload
        torch.cuda.device_count = lambda: 1
        _torchwick_autoload.autoload()
        assert not hasattr(torch, "webgpu")
        import torch_webgpu
        assert torch.webgpu.is_available()
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_keeps_its_backward_pass():
    done = run_python("""
        import torch
        x = torch.ones(3, device="cuda", requires_grad=True)
        x.square().sum().backward()
        print(torch.accelerator.current_accelerator(), x.grad.tolist())
    """)
    assert done.stdout == "cuda [2.0, 2.0, 2.0]\n", done.stderr


@pytest.mark.parametrize(
    ("environment", "message"), [(NO_DRIVER, "no WebGPU adapter"), ({"TORCHWICK_ADAPTER": "Voodoo 2"}, "Voodoo 2")]
)
def test_without_an_adapter_the_cpu_works_and_the_device_says_why_not(environment, message):
    done = run_python(
        """
        import torch, torchwick
        assert not torch.webgpu.is_available()
        torch.ones(2, requires_grad=True).sum().backward()
        try:
            torch.ones(2, device="webgpu")
        except RuntimeError as error:
            print(error)
        """,
        **environment,
    )
    assert done.returncode == 0, done.stderr
    assert message in done.stdout


def test_another_torch_gets_the_command_that_rebuilds():
    done = run_python(
        """
        import torch, _torchwick_autoload
        torch.__version__ = "2.9.0"
        _torchwick_autoload.autoload()
        print("torch works")
        import torchwick
        """,
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
    )
    assert done.stdout == "torch works\n"
    assert "but torch 2.9 is installed" in done.stderr
    assert "--no-build-isolation" in done.stderr


def test_the_debug_switch_shows_plans_shaders_and_times():
    name = torch.webgpu.get_device_name()
    code = "import torch, torchwick; torch.ones(9, device='webgpu').sum().item()"
    done = run_python(code, TORCHWICK_DEBUG="plan,wgsl,time", TORCHWICK_ADAPTER=name)
    assert done.returncode == 0, done.stderr
    for expected in ("plan", "@compute", " us  reduce_add"):
        assert expected in done.stderr


def test_info_lists_adapters_limits_and_features():
    done = run_python("from torchwick._cli import main; main()", "info")
    properties = torch.webgpu.get_device_properties()
    for expected in ("webgpu:0", properties.name, "binding", *properties.features):
        assert expected in done.stdout


def test_an_unknown_library_is_refused_by_name():
    result = run_python("import torchwick", TORCHWICK_WEBGPU_LIBRARY="vulkan")
    assert 'TORCHWICK_WEBGPU_LIBRARY is "vulkan"' in result.stderr


@pytest.mark.parametrize("extension", [core, native], ids=["core", "native"])
def test_an_extensions_stub_names_what_it_has(extension):
    package, name = extension.__name__.split(".")
    stub = ast.parse((files(package) / f"{name}.pyi").read_text()).body
    declared = {each.name for each in stub if isinstance(each, (ast.FunctionDef, ast.ClassDef))}
    declared |= {each.target.id for each in stub if isinstance(each, ast.AnnAssign)}
    assert declared == {name for name in dir(extension) if not name.startswith("_")}


@pytest.mark.skipif(not find_libraries()[2], reason="needs Dawn")
def test_dawn_keeps_its_shaders_for_the_next_process(tmp_path):
    def run():
        code = "import torch, torchwick; print(torch.arange(3, device='webgpu').exp2().tolist())"
        done = run_python(code, TORCHWICK_WEBGPU_LIBRARY="dawn", TORCHWICK_PLAN_CACHE=str(tmp_path))
        assert done.stdout == "[1.0, 2.0, 4.0]\n", done.stderr
        return {each: each.stat().st_ino for each in (tmp_path / "shaders").iterdir()}

    # One that was not found would have been written again.
    assert (first := run()) and run() == first


@pytest.mark.skipif(not find_libraries()[2], reason="needs Dawn")
def test_another_version_of_dawns_package_is_not_passed_over_in_silence(tmp_path):
    (tmp_path / "wgpudawn-0.1.dist-info").mkdir()
    (tmp_path / "wgpudawn-0.1.dist-info" / "METADATA").write_text("Name: wgpudawn\nVersion: 0.1\n")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import _torchwick_startup.extension"
    unasked, wgpu, dawn = (run_python(code, TORCHWICK_WEBGPU_LIBRARY=name) for name in ("", "wgpu", "dawn"))
    assert unasked.returncode == 0 and "cannot reach tensor cores" in unasked.stderr
    assert (wgpu.returncode, wgpu.stderr) == (0, "")
    assert dawn.returncode != 0 and "pip install wgpudawn==" in dawn.stderr
