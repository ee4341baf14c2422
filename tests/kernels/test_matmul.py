import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, FLOATS, assert_same, check, sample

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 896, 37), (1, 4864, 5), (3, 35, 9), (7, 64, 70), (130, 72, 131)]
)
def test_linear(dtype, rows, depth, columns):
    weight = sample(columns, depth, dtype=dtype) / depth**0.5
    check(F.linear, sample(rows, depth, dtype=dtype), weight, sample(columns, dtype=dtype))


@pytest.mark.parametrize(("rows", "depth", "columns"), [(68, 40, 72), (67, 33, 5)])
def test_every_operand_layout(rows, depth, columns):
    def products(a, b):
        lefts, rights = (a, a.t().contiguous().t()), (b, b.t().contiguous().t())
        return [left @ right for left in lefts for right in rights] + [a[1:, 1::2] @ b[1::2, 1:]]

    check(products, sample(rows, depth), sample(depth, columns))


def test_batches_vectors_and_scaling():
    def products(a, b, c):
        vectors = a[0] @ b[0, :, 0], a[0, 0] @ b[0], a[0, 0] @ a[0, 1], a[..., :1] @ b[:, :1]
        return a @ b, a @ b[:1].expand_as(b), a @ a.mT, torch.baddbmm(c, a, b, beta=0.5, alpha=2), *vectors

    check(products, sample(3, 5, 12), sample(3, 12, 7), sample(5, 7))


def test_an_output_that_is_also_an_input():
    def products(x):
        torch.mm(x[0], x[1], out=x[2])
        x[0].addmm_(x[1], x[2])
        return x

    check(products, sample(3, 8, 8))


def test_a_depth_longer_than_a_software_loop():
    check(lambda x: x @ x.t(), torch.randint(0, 4, (2, 200003)).float(), tolerance=0)


def test_an_empty_depth_and_an_ignored_addend():
    x = torch.empty(2, 0, device=DEVICE)
    assert_same(torch.addmm(torch.full((2, 2), float("nan"), device=DEVICE), x, x.t(), beta=0), torch.zeros(2, 2))
