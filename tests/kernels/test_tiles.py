"""The kernels for many rows: tiles and their choice, split depths, and maps that take four elements at once."""

import pytest
import torch
import torch.nn.functional as F
from torchwick._extension import native

from tests.support.helpers import DEVICE, assert_same, check, moved, run_python, sample

pytestmark = pytest.mark.usefixtures("gpu_kernels")


@pytest.fixture
def tiles():
    """The numbers of those that fit the device."""
    properties = torch.webgpu.get_device_properties()
    return range(3 if properties.max_workgroup_bytes <= 16384 else 6 if properties.max_workgroup_bytes <= 32768 else 7)


@pytest.mark.parametrize(("depth", "transposed"), [(328, False), (37, True)])
def test_every_tile_gives_the_same_bits(tiles, depth, transposed):
    a, b = sample(150, depth), sample(140, depth) / depth**0.5
    left, right = moved([a.t().contiguous().t(), b.t().contiguous()] if transposed else [a, b.t()], DEVICE)
    products = []
    for tile in tiles:
        native.force_candidate(tile)
        products.append((left @ right).cpu())
    assert_same(products[0], a @ b.t())
    assert all(torch.equal(product, products[0]) for product in products)


@pytest.mark.parametrize("columns", [24, 23])
def test_a_split_depth_keeps_its_epilogue(columns):
    def layer(x, weight, bias, residual):
        return residual.add_(F.silu(F.linear(x, weight, bias)))

    inputs = sample(40, 1000), sample(columns, 1000) / 30, sample(columns), sample(40, columns)
    assert check(layer, *inputs, compiled=True) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("half", [32, 30])
def test_large_maps(dtype, half):
    def rotate(x, cos, cache, slots):
        x = x.transpose(0, 1)
        return cache.index_copy_(1, slots, x * cos + torch.cat([-x[..., half:], x[..., :half]], -1))

    x, cos, cache = (sample(*shape, dtype=dtype) for shape in ((520, 8, 64), (520, 64), (8, 600, 64)))
    check(rotate, x, cos, cache, torch.randperm(600)[:520], compiled=True, tolerance=4 * torch.finfo(dtype).eps)
    check(lambda x, cos: x[1:].mul_(cos[1:, None]), x, cos)


def test_the_choice_of_tiles_is_kept_and_rebuilt(tmp_path):
    def shaders_compiled():
        code = """
            import torch, torchwick
            from torchwick._extension import native
            native.configure({"TORCHWICK_PROFILE": "discrete"})
            native.force_candidate(None)
            x = torch.ones(40, 16)
            assert (x.to("webgpu") @ x.to("webgpu").T).cpu().equal(x @ x.T)
            assert torch.webgpu.stats()["dispatches"] == 1
            print(torch.webgpu.stats()["shaders_compiled"])
        """
        result = run_python(code, TORCH_HOME=str(tmp_path))
        assert result.returncode == 0, result.stderr
        return int(result.stdout)

    assert shaders_compiled() > 1
    assert shaders_compiled() == 1
    (file,) = (tmp_path / "torchwick").iterdir()
    *shape, _ = file.read_bytes().split()
    file.write_bytes(b" ".join([*shape, b"99\n\xff\x00"]))
    assert shaders_compiled() > 1
    assert file.read_bytes().split()[:-1] == shape
