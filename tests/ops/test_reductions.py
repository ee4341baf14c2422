import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, FLOATS, assert_same, check, sample, stat

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("dims", [0, 2, (0, 2), (1, 2), None])
def test_folds_over_any_dimensions(dims):
    def folds(x):
        x = x.transpose(0, 1)[:, :, 1:]
        return (
            x.sum(dims),
            x.mean(dims, keepdim=True),
            x.var(dims),
            x.norm(dim=dims),
            (x > 2).any(dims),
            x.amin(dims or ()),
        )

    check(folds, sample(5, 6, 71), tolerance=1e-4)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int64, torch.uint8, torch.bool])
def test_extremes_take_the_first_of_ties(dtype):
    def extremes(x):
        return *x.max(1), *x.min(0), x.max(), x.to(torch.int32 if dtype == torch.bool else dtype).argmax()

    check(extremes, torch.randint(0, 3, (7, 300)).to(dtype))


def test_nan_wins_extremes():
    x = sample(3, 500)
    x[0, 0] = x[1, 333] = x[1, 400] = float("nan")
    check(lambda x: (x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)), x)


def test_rows_longer_than_a_software_loop():
    check(
        lambda x: (x.sum(1), x.argmax(1), x.cumsum(1), x.t().contiguous().sum(0)), torch.randint(0, 99999, (2, 300007))
    )


def test_sixteen_bit_sums_are_done_in_float32():
    check(lambda x: (x.sum(), (x * 100).mean(), x.cumsum(0)[-1]), torch.ones(6000).half(), tolerance=0)


@pytest.mark.parametrize("shape", [(1,), (3, 5), (70, 300), (2, 1237)])
def test_scans(shape):
    check(
        lambda x, m: (x.cumsum(-1), x.cumsum(0), m.cumsum(-1), x.sign().cumprod(-1)),
        sample(*shape),
        sample(*shape) > 0,
        tolerance=1e-4,
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_and_norms(dtype):
    def normalized(x, weight, bias):
        hidden = x.masked_fill(x < 0, float("-inf"))
        return hidden.softmax(-1), x.log_softmax(0), F.layer_norm(x, (96,), weight, bias), F.rms_norm(x, (96,), weight)

    check(normalized, sample(5, 96, dtype=dtype) * 4 + 5, sample(96, dtype=dtype), sample(96, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("descending", [False, True])
def test_sorting_is_stable(dtype, descending):
    x = sample(3, 333, dtype=dtype)
    if dtype.is_floating_point:
        x[0, :4] = torch.tensor([float("nan"), float("inf"), 0.0, -0.0])
    check(lambda x: [*x.sort(dim=1, descending=descending, stable=True), *x.sort(dim=0, stable=True)], x, tolerance=0)


def test_top_k_and_membership():
    check(
        lambda x, ids: (*x.topk(5), *x.topk(2, 0, largest=False), torch.isin(ids, ids[:3])),
        sample(4, 1000),
        sample(60, dtype=torch.int64),
    )


@pytest.mark.parametrize(
    ("rows", "length", "kept"), [(2, 5, 5), (2, 1025, 256), (2, 40001, 50), (70, 128, 8), (70, 257, 8)]
)
@pytest.mark.parametrize("largest", [True, False])
def test_selection_equals_a_stable_sort(rows, length, kept, largest):
    x = sample(rows, length, dtype=torch.bfloat16)
    x[0, -1], x[1, 3] = float("nan"), -float("inf")
    expected = [part[:, :kept] for part in x.sort(descending=largest, stable=True)]
    assert_same(x.to(DEVICE).topk(kept, largest=largest), expected, 0)


@pytest.mark.parametrize("shape", [(2**22 + 4097,), (2, 2**20 + 4096), (2**20 + 1, 2)])
def test_scans_of_millions(shape):
    def scans(x):
        dim = shape.index(max(shape))
        return (
            x.cumsum(dim, dtype=torch.int32),
            x.float().cumsum(dim),
            *(x.cumsum(dim).int().cummax(dim) if dim else ()),
        )

    check(scans, torch.randint(-1, 2, shape, dtype=torch.int8))


@pytest.mark.parametrize(("rows", "length", "kept"), [(1, 9001, 512), (3, 700, 700), (70, 600, 1), (2, 1500, 1400)])
@pytest.mark.parametrize("largest", [True, False])
def test_an_unsorted_topk_selects_without_sorting_and_takes_the_earliest_ties(rows, length, kept, largest):
    x = torch.randn(length, rows).t()
    x[:, ::3] = x[:, ::3].round()
    x[:, 5], x[:, 7], x[0, length // 2 :] = torch.nan, torch.inf, -torch.inf
    expected = x.sort(descending=largest, stable=True).indices[:, :kept]
    on_device = x.to(DEVICE)
    torch.webgpu.reset_stats()
    values, indices = (each.cpu() for each in on_device.topk(kept, largest=largest, sorted=False))
    assert 0 < stat("dispatches") <= 4
    assert indices.sort().values.equal(expected.sort().values)
    assert_same(values, x.gather(1, indices), 0)
