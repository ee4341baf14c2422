import pytest
import torch
import torch.nn.functional as F
from torchwick._extension import native

from tests.support.helpers import DEVICE, assert_same, check, fuses_whole_layers, moved, sample, stat, traced

pytestmark = pytest.mark.usefixtures("gpu_kernels")


def rms_norm(x, gain):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * gain


def test_pointwise_ops_and_views_are_one_dispatch():
    assert check(lambda x, y: (x.t()[1:] * y + 1).sigmoid().flatten(), sample(6, 9), sample(6), compiled=True) == 1


def test_a_norm_and_sibling_matmuls_are_one_dispatch():
    def project(x, gain, bias, *weights):
        normed = rms_norm(x, gain)
        return [F.linear(normed, weight, bias[: len(weight)]) for weight in weights]

    inputs = sample(1, 64), sample(64), sample(40), sample(40, 64), sample(9, 64)
    assert check(project, *inputs, compiled=True, tolerance=1e-4) == 1


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda x, gain: rms_norm(x, gain) + gain,
        lambda x, gain: rms_norm(x, gain).tanh(),
        lambda x, gain: rms_norm(x.view(4, 16), gain[:16]).view(1, 64),
        lambda x, gain: x * x.abs().amax(-1, keepdim=True) * gain,
        lambda x, gain: F.layer_norm(x, (64,), gain),
    ],
)
def test_what_only_resembles_a_norm_stays_apart(near_miss):
    inputs = sample(1, 64), sample(64), sample(40, 64)
    assert (
        check(lambda x, gain, weight: F.linear(near_miss(x, gain), weight), *inputs, compiled=True, tolerance=1e-4) > 1
    )


@pytest.mark.parametrize(("other_input", "dispatches"), [(False, 1), (True, 2)])
def test_a_gate_fuses_only_with_a_matmul_of_the_same_input(other_input, dispatches):
    def gated(x, y, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(y if other_input else x, up)

    inputs = sample(3, 32), sample(3, 32), sample(50, 32), sample(50, 32)
    assert check(gated, *inputs, compiled=True, tolerance=1e-4) == dispatches


def rotate(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def decode_inputs(written=1):
    cache = sample(1, 2, 24, 16), sample(1, 2, 24, 16)
    new = sample(1, 6, 1, 16), sample(1, 2, written, 16), sample(1, 2, written, 16)
    return *cache, *new, sample(16), sample(16), torch.arange(written) + 5


def decode(keys, values, query, key, value, cos, sin, position, repeat=lambda x: x.repeat_interleave(3, 1)):
    keys.index_copy_(2, position, rotate(rms_norm(key, cos), cos, sin))
    values.index_copy_(2, position, value)
    mask = torch.arange(24, device=keys.device).view(1, 24) <= position[-1]
    query = rotate(rms_norm(query, sin), cos, sin)
    return F.scaled_dot_product_attention(query, repeat(keys), repeat(values), mask), keys, values


def test_head_norms_rotation_and_the_cache_write_join_attention():
    assert check(decode, *decode_inputs(), compiled=True, tolerance=1e-4) <= (2 if fuses_whole_layers() else 4)


def test_heads_repeated_in_another_order_stay_right():
    check(
        lambda *inputs: decode(*inputs, lambda x: x.repeat(1, 3, 1, 1)), *decode_inputs(), compiled=True, tolerance=1e-4
    )


def test_a_write_of_two_rows_stays_apart():
    assert check(decode, *decode_inputs(written=2), compiled=True, tolerance=1e-4) > 2


def test_the_old_contents_of_a_mutated_input_are_still_read():
    def update(cache, row):
        updated = cache.index_copy(0, row, cache[:1] * 2)
        old = cache.cumsum(0)
        cache.copy_(updated)
        return old, cache

    check(update, sample(5, 8), torch.tensor([3]), compiled=True)


def test_inputs_that_share_memory():
    def shift(x):
        torch.compile(lambda a, b: a.add_(b * 2), backend="webgpu" if x.is_webgpu else "eager")(x[1:], x[:-1])
        return x

    check(shift, sample(600))


def test_ops_that_need_data_run_eagerly_between_compiled_parts():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check(lambda x: (x * 2)[x > 0].exp() + 1, sample(40), compiled=True)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
def test_an_op_that_the_device_lacks_falls_back_inside_a_graph(allow_fallback):
    assert check(lambda x: torch.i0(x * 2) + 1, sample(40), compiled=True) == 2
    assert stat("cpu_fallbacks") == 1


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_decomposed_op_inside_a_graph(allow_fallback, dtype):
    check(lambda x, y: F.glu(x) * (y + 1), sample(3, 8).to(dtype), sample(4), compiled=True, tolerance=1e-5)


def test_a_changing_python_number_is_not_baked_in():
    scale = torch.compile(lambda x, factor: x * factor, backend="webgpu")
    assert [scale(torch.ones(2, device=DEVICE), factor)[0].item() for factor in (1.5, 2.5, 3.5, 4, 5)] == [
        1.5,
        2.5,
        3.5,
        4,
        5,
    ]


def test_outputs_outlive_the_next_call():
    double = torch.compile(lambda x: x * 2, backend="webgpu", mode="reduce-overhead")
    first, second = double(torch.ones(3, device=DEVICE)), double(torch.zeros(3, device=DEVICE))
    assert (first.tolist(), second.tolist()) == ([2, 2, 2], [0, 0, 0])


def test_the_backward_pass():
    def gradient(x, weight):
        loss = torch.compile(lambda x, w: F.silu(x @ w).square().mean(), backend="webgpu" if x.is_webgpu else "eager")
        return torch.autograd.grad(loss(x, weight.requires_grad_()), weight)

    check(gradient, sample(5, 8), sample(8, 12))


@pytest.mark.parametrize(("cut", "dispatches"), [(24, 1), (20, 2)])
def test_halves_of_one_matmul_fuse_and_other_parts_do_not(kernels, cut, dispatches):
    def gated(x, weight, bias):
        both = torch.nn.functional.linear(x, weight, bias)
        return torch.nn.functional.silu(both[:, :24]) * both[:, cut : cut + 24]

    assert check(gated, sample(3, 32), sample(48, 32) / 6, sample(48), compiled=True) == dispatches


def test_a_recording_pauses_for_the_host_in_every_run():
    def on_host(tensor):
        return native.call_on_host(lambda given, wanted: wanted.copy_(given.cpu().repeat(2, 1)), tensor, [6, 3])

    def function(x, out, call):
        kept = x.exp()
        out.copy_(call(call(kept.T + 1)[1:4] * x)[3:] - kept)

    tensors = moved([sample(3, 3), sample(3, 3)], DEVICE)
    run = traced(lambda *given: function(*given, on_host), *tensors)
    assert stat("readbacks") == 0
    for _ in range(2):
        expected = [sample(3, 3), sample(3, 3)]
        run(*(tensors := moved(expected, DEVICE)))
        function(*expected, lambda tensor: tensor.repeat(2, 1))
        assert_same(tensors, expected)


@pytest.mark.parametrize("guarded", [False, True])
def test_a_write_is_not_batched_with_the_scatter_that_it_steers(guarded):
    def scatter(x, index, values):
        index = (index * 7) % 64
        if guarded:
            mask = index > 31
            return mask, x.index_put_((mask,), torch.tensor(3.0))
        return index, x.scatter_(1, index, values)

    index = torch.stack([torch.randperm(64) for _ in range(64)], dim=1).t().contiguous().t().t()
    check(scatter, torch.zeros(64, 64), index, sample(64, 64), compiled=True)


both_places = pytest.mark.parametrize("device", [DEVICE, "cpu"])


@both_places
@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.flip(0),
        lambda x: x.sort(0).values,
        lambda x: x.softmax(0),
        lambda x: x.cumsum(1),
        lambda x: F.pad(x, (1, 1)),
        lambda x: x.roll(1, 0),
        lambda x: x.tril()[1:],
        lambda x: (x * 2).tril_(),
        lambda x: (x * 2).scatter_(1, x.argmax(1, keepdim=True), 0.0),
        lambda x: torch.ops.aten.cumsum_.default(x.clone(), 0),
    ],
)
def test_strides_are_those_that_were_traced(device, op):
    def function(x):
        y = op(x.t())
        return y, y.as_strided((3, 3), y.stride()) * 1, torch.tensor(y.stride())

    x = sample(4, 5)
    result, corner, strides = torch.compile(function, backend="webgpu", fullgraph=True)(x.to(device))
    assert_same([result, corner], function(x)[:2])
    assert result.stride() == tuple(strides.tolist())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_channels_last_cpu_model_keeps_its_layout(dynamic):
    model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    x = sample(2, 3, 6, 7).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(torch.compile(model, backend="webgpu", dynamic=dynamic)(x), model(x), check_stride=True)


@torch.library.custom_op("tests::triple_", mutates_args=["values"])
def triple_(values: torch.Tensor) -> None:
    values.mul_(3)


@both_places
def test_a_custom_op_writes_a_view_of_an_input_with_an_offset(device):
    def function(values):
        triple_(values[1])
        return values.sum(0)

    expected, actual = torch.arange(12.0).view(4, 3), torch.arange(12.0, device=device).view(4, 3)
    assert_same([torch.compile(function, backend="webgpu")(actual[1:]), actual], [function(expected[1:]), expected])


def peak_of(function, *inputs):
    function(*inputs)
    torch.webgpu.reset_peak_memory_stats()
    before = torch.webgpu.memory_allocated()
    function(*inputs)
    return torch.webgpu.max_memory_allocated() - before


@torch.library.custom_op("tests::neg_", mutates_args=["values"])
def neg_(values: torch.Tensor) -> None:
    values.neg_()


@both_places
def test_a_custom_op_with_the_name_of_torchs_writes_a_transposed_tensor(device):
    def function(x):
        torch.ops.tests.neg_(y := x.t() * 2)
        return y

    x = sample(4, 5)
    assert_same(torch.compile(function, backend="webgpu", fullgraph=True)(x.to(device)), function(x))


@both_places
@pytest.mark.parametrize("shape", [(1, 4), (4, 1)])
def test_a_write_to_an_expanded_tensor_is_refused(device, shape):
    def function(x):
        (y := x * 2).expand(4, 4).fill_(2)
        return y

    with pytest.raises(RuntimeError, match="single memory location"):
        torch.compile(function, backend="webgpu", fullgraph=True)(sample(*shape).to(device))


@torch.library.custom_op("tests::halved", mutates_args=[])
def halved(values: torch.Tensor) -> torch.Tensor:
    return values / 2


halved.register_fake(torch.empty_like)


def test_values_between_parts_are_freed_after_their_last_use():
    def chain(x):
        for _ in range(12):
            x = halved(F.dropout(x.sin() * 2, 0.1))
        return x

    x = torch.rand(256, 256, device=DEVICE)
    assert peak_of(torch.compile(chain, backend="webgpu"), x) <= 5 * x.nbytes


@pytest.mark.parametrize("place", [lambda row: row, lambda row: (row, slice(2, 9)), lambda row: (slice(None), row)])
def test_assigning_rows_copies_only_the_rows(place):
    def fill(x):
        y = x.new_zeros(20, 64, 64)
        for row in range(1, 20):
            y[place(row)] = y[place(row - 1)] + x
        return y

    assert check(fill, sample(64), compiled=True) <= 2 * 20
    assert peak_of(torch.compile(fill, backend="webgpu"), torch.ones(64, device=DEVICE)) < 1.5 * 20 * 64 * 64 * 4


def test_random_ops_are_inside_the_plan_and_draw_what_eager_ones_draw():
    def noisy(x):
        return F.dropout(x.sin(), 0.4) * torch.rand_like(x) + torch.randn(x.shape[1], device=x.device)

    x, results = torch.ones(5, 33, device=DEVICE), []
    for function in (noisy, torch.compile(noisy, backend="webgpu", fullgraph=True)):
        torch.manual_seed(3)
        first = function(x)
        torch.webgpu.reset_stats()
        results.append([first, function(x), function(x[:, :20]), torch.rand(2, device=DEVICE)])
    assert torch.webgpu.stats()["dispatches"] <= 5
    assert_same(results[1], [each.cpu() for each in results[0]])
    assert not results[1][0].equal(results[1][1])
