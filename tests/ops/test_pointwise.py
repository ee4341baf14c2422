import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, FLOATS, INTEGERS, assert_same, check, sample

NAN, INF = float("nan"), float("inf")
EDGES = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-5, -1e-5, 45.0, -90.0, 3e4, INF, -INF, NAN])

UNARY = """abs neg sign floor ceil round trunc reciprocal sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan atan erf
    tanh sigmoid relu isnan isinf isfinite logical_not asin acos sinh cosh asinh acosh atanh exp2 erfc erfinv lgamma
    digamma logit frac angle signbit nan_to_num""".split()  # noqa: SIM905
BINARY = """add sub mul div floor_divide remainder fmod pow atan2 maximum minimum eq ne lt le gt ge logical_and
    logical_or logical_xor copysign xlogy fmax fmin heaviside hypot logaddexp logaddexp2""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_match_on_edge_values(name):
    check(getattr(torch, name), torch.cat([EDGES, sample(200) * 3]))


@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_match_on_all_pairs_of_edge_values(name):
    values = torch.cat([EDGES, sample(20) * 3])
    check(getattr(torch, name), values[:, None], values)


@pytest.mark.parametrize("dtype", FLOATS)
def test_activations(dtype):
    def activations(x):
        rarer = [each(x) for each in (F.elu, F.selu, F.mish, F.hardswish, F.hardsigmoid, F.logsigmoid, F.softshrink)]
        return F.silu(x), F.gelu(x), F.gelu(x, approximate="tanh"), F.softplus(x), F.leaky_relu(x), F.relu6(x), rarer

    check(activations, torch.cat([EDGES[:-3], sample(99) * 4]).to(dtype))


def test_the_tails_of_the_error_function_keep_their_digits():
    x = torch.linspace(0, 9, 500)
    torch.testing.assert_close(x.to(DEVICE).erfc().cpu(), x.erfc(), rtol=3e-5, atol=0)
    near_ends = torch.cat([1 - torch.logspace(-7, 0, 300), torch.logspace(-20, -1, 50)])
    torch.testing.assert_close(near_ends.to(DEVICE).erfinv().cpu(), near_ends.erfinv(), rtol=1e-5, atol=0)


def test_sine_and_cosine_stay_accurate_at_long_positions():
    angles = torch.cat([torch.rand(2000) * 131072, torch.tensor([1e10, -3e20, 3.4e38])])
    check(lambda x: (x.sin(), x.cos()), angles, tolerance=3e-7)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps_and_floors(dtype):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min + 1, limits.max, (150,), dtype=dtype)
    y = torch.cat([x.flip(0)[:75], sample(75, dtype=dtype)]) | 1
    shift = torch.randint(0, limits.bits, (150,), dtype=dtype)

    def arithmetic(x, y, shift):
        divisions = x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc")
        bits = x & y, x ^ y, ~x, x.bitwise_left_shift(shift), x.bitwise_right_shift(shift)
        return x + y, x - y, x * y, -x, x.abs(), x.sign(), x < y, x.maximum(y), x.pow(shift), *divisions, *bits

    check(arithmetic, x, y, shift)


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool])
def test_casts_are_exact(source):
    x = (torch.rand(77) * 100 * (torch.rand(77) > 0.2)).to(source)
    for target in {*FLOATS, *INTEGERS, torch.bool} - {source}:
        check(lambda x, target=target: x.to(target), x, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_rounding_matches_for_every_value_and_midpoint(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    normal = values[~(values.float().abs() < torch.finfo(torch.float32).tiny)]
    check(torch.Tensor.float, normal, tolerance=0)
    midpoints = (normal[1:].float() / 2 + normal[:-1].float() / 2)[normal[1:].float().abs() > 1e-30]
    check(lambda x: x.to(dtype), torch.cat([midpoints, midpoints * 1.00001, torch.tensor([7e4, 1e-9])]), tolerance=0)


def test_wide_integers_convert_to_and_from_float():
    check(lambda x: (x.float(), x.float().long()), torch.randint(-(2**62), 2**62, (300,)), tolerance=0)


def test_type_promotion_and_scalars():
    def mixed(f, h, i, b):
        return f + i, h * 2.5, i / 2, i * 0.5, b + b, b * i, 2 - h, 2**f, h == 0.1, i.add(i, alpha=3), h + f[0]

    check(mixed, sample(9), torch.full((9,), 0.1).half(), sample(9, dtype=torch.int32), sample(9, dtype=torch.bool))


def test_selection_and_clamping():
    def selections(x, y, mask):
        clamps = x.clamp(-0.5, 0.5), x.clamp(min=y), x.clamp_max(0)
        return torch.where(mask, x, y), torch.where(mask, 1.0, -INF), x.masked_fill(mask, NAN), x.lerp(y, 0.7), *clamps

    check(selections, sample(4, 1, 5), sample(3, 5), sample(3, 1, dtype=torch.bool))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.int64])
def test_writes_through_views_leave_their_neighbours(dtype):
    def writes(x, y):
        x[1, 1:4].add_(y[:3])
        x[:, 5].mul_(2)
        x[2:, ::3].t().sub_(1)
        torch.add(y[:7], y[1:8], out=x[4])
        x[0].copy_(x[3])
        x[3, 2:3].fill_(7)
        x[:, 0].add_(x[:, 1])
        return x

    check(writes, sample(5, 7, dtype=dtype), sample(9, dtype=dtype))


def test_outputs_keep_the_layout_of_their_inputs():
    x = sample(2, 3, 4, 5).permute(0, 2, 3, 1)
    assert (x.to(DEVICE) + 1).stride() == (x + 1).stride()


def test_more_workgroups_than_one_grid_dimension():
    check(lambda x: x * 3 + 1, torch.randint(0, 99, (65536 * 256 + 77,), dtype=torch.int32))


def test_empty_tensors():
    none = torch.empty(0, 3, device=DEVICE)
    assert_same([none + 1, none.sum(0), none.softmax(1)], [torch.empty(0, 3), torch.zeros(3), torch.empty(0, 3)])


def test_activation_gradients():
    def gradient(x):
        x = x.requires_grad_()
        total = F.silu(x) + F.gelu(x) + F.gelu(x, approximate="tanh") + x.tanh() + x.sigmoid() + x.relu()
        return torch.autograd.grad((total.softmax(0) + total.log_softmax(0)).square().mean(), x)

    check(gradient, sample(50))
