"""Pooling, resampling and norms at sizes past one tile, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, FLOATS, check, sample, with_gradients


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, (4, 3), (3, 1), (2, 0), (1, 3)),
        lambda x: F.max_pool2d(x, 5, 1),
        lambda x: F.adaptive_max_pool2d(x, (5, 7)),
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        lambda x: F.adaptive_avg_pool2d(x, (5, 30)),
        lambda x: F.pad(x, (3, -2, 0, 9), "reflect"),
        lambda x: F.pad(x, (0, 30, 2, 1), "replicate"),
        lambda x: F.interpolate(x, scale_factor=1.7),
        lambda x: F.interpolate(x, scale_factor=(4, 2)),
        lambda x: F.interpolate(x, (40, 9), mode="bilinear", align_corners=True),
        lambda x: F.interpolate(x, (40, 9), mode="bicubic", antialias=True),
        lambda x: F.batch_norm(x, None, None, x[0, :, 0, 0], x[1, :, 0, 0], training=True),
        lambda x: F.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
        lambda x: F.layer_norm(x, (17, 23), x[0, 0], x[1, 1]),
    ],
)
def test_layers_on_channels_last_images(layer):
    check(with_gradients(layer), sample(2, 4, 17, 23).to(memory_format=torch.channels_last), tolerance=2e-4)


def with_weights(layer):
    """A function of the input and the layer's weights, whose gradients are then compared too."""
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(x, *given):
        output = torch.func.functional_call(layer, dict(zip(names, given, strict=True)), (x,))
        return output[0] if isinstance(output, tuple) else output

    return with_gradients(run), [each.detach() for each in weights]


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers(kind):
    function, weights = with_weights(kind(6, 8, bidirectional=True))
    check(function, sample(4, 2, 6), *weights)
    layer = kind(6, 8)
    with torch.no_grad():
        assert check(lambda x: layer.to(x.device)(x)[0], sample(32, 2, 6)) <= 32 * 4


@pytest.mark.parametrize("kind", [torch.nn.LSTMCell, torch.nn.GRUCell])
def test_recurrent_cells_compile_and_keep_the_precision_of_float64(kind, allow_fallback):
    cell = kind(6, 8, bias=False)
    function, weights = with_weights(cell)
    check(function, *(each.double() for each in (sample(2, 6), *weights)), tolerance=1e-12)
    compiled = torch.compile(cell, backend="webgpu", fullgraph=True, dynamic=True)
    check(with_gradients(lambda x: (compiled if x.is_webgpu else cell).to(x.device)(x)[0]), sample(3, 6))


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    function, weights = with_weights(torch.nn.utils.parametrizations.weight_norm(torch.nn.Conv1d(4, 6, 3), dim=dim))
    check(function, sample(2, 4, 9), *weights)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.uint8])
def test_repeated_indices_accumulate(dtype):
    def fold(x, index, values):
        each = index[:, None].expand_as(values)
        return (
            x.index_add(0, index, values),
            x.index_put((index,), values, accumulate=True),
            x.scatter_reduce(0, each, values, "amin", include_self=False),
        )

    check(fold, torch.ones(9, 5, dtype=dtype), torch.randint(7, (300,)), torch.randint(3, (300, 5)).to(dtype))


def test_sums_over_repeated_indices_are_repeatable():
    index, values = torch.randint(3, (5000,), device=DEVICE), torch.randn(5000, device=DEVICE)
    first, second = (values.new_zeros(3).index_add(0, index, values) for _ in range(2))
    assert first.equal(second)


def test_a_bad_index_accumulates_nothing():
    x = torch.zeros(3, device=DEVICE).index_add_(0, torch.tensor([1, 3], device=DEVICE), torch.ones(2, device=DEVICE))
    with pytest.raises(IndexError):
        torch.webgpu.synchronize()
    assert x.tolist() == [0, 1, 0]


def test_the_gradient_of_a_table_larger_than_one_core_binding():
    ids = torch.tensor([39999, 0, 20000, 39999, 7])
    check(
        with_gradients(lambda table: F.embedding(ids.to(table.device), table, padding_idx=7)), torch.ones(40000, 1024)
    )


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_a_float64_convolution_runs_on_the_cpu(allow_fallback):
    x, weight = sample(1, 2, 9).double(), sample(3, 2, 3).double()
    function = with_gradients(F.conv1d)
    torch.testing.assert_close(function(x.to(DEVICE), weight.to(DEVICE)), function(x, weight), check_device=False)


def test_small_linear_systems():
    def solve(matrices, sides):
        inverses = torch.linalg.inv(matrices)
        return torch.linalg.solve(matrices, sides), torch.linalg.solve(matrices[0], sides[0, :, 0]), inverses

    check(solve, sample(3, 4, 4), sample(3, 4, 2), tolerance=1e-3)
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.solve(torch.ones(2, 2, device=DEVICE), torch.ones(2, device=DEVICE))
