"""Tensors past 2 GiB, which no binding holds, and past 2**31 elements, which no index does."""

import pytest
import torch

from tests.support.helpers import DEVICE, assert_same

properties = torch.webgpu.get_device_properties()
pytestmark = pytest.mark.skipif(
    properties.kind == "software" or properties.max_buffer_bytes < 3 * 2**30, reason="needs a large GPU"
)


@pytest.fixture(scope="module")
def long_row():
    x = torch.zeros(2**31 + 2**20, dtype=torch.uint8)
    x[2**31 + 5] = 1
    return x.to(DEVICE)


def test_a_matrix_past_two_gibibytes():
    rows, width = 2**17 + 2**14, 4096
    steps, row, vectors = torch.rand(rows, 1), torch.randn(width), torch.randn(40, width) / 64
    table = steps.to(DEVICE) * row.to(DEVICE)
    ids = torch.tensor([0, rows - 1, 2**17 + 1, 77])
    assert_same(torch.nn.functional.embedding(ids.to(DEVICE), table), steps[ids] * row)
    assert_same(table.sum(1), steps[:, 0] * row.sum(), 1e-3)
    assert_same(table.sum(0) / rows, steps.mean() * row, 1e-4)
    assert_same(table.T.contiguous()[-1], steps[:, 0] * row[-1])
    for count in (1, 40):
        assert_same(vectors[:count].to(DEVICE) @ table.T, vectors[:count] @ row[:, None] * steps.T, 1e-4)


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda x: x.cpu()[2**31 + 5], 1),
        (lambda x: x[2**31 + 5], 1),
        (lambda x: x[2**31 :].sum(), 1),
        (lambda x: x[: 2**31 - 1].sum(), 0),
        (lambda x: x.sum(), 1),
        (lambda x: (x + 1)[2**31 + 5], 2),
        (lambda x: x.argmax(), 2**31 + 5),
        (lambda x: x[torch.tensor([2**31 + 5], device=DEVICE)], 1),
        (lambda x: x.flip(0)[2**20 - 6], 1),
        (lambda x: x.view(2, -1).T.contiguous().view(-1)[2 * (2**31 + 5 - len(x) // 2) + 1], 1),
        (lambda x: x.view(-1, 1024).sum(1)[2**21], 1),
        (lambda x: x.cumsum(0, dtype=torch.uint8)[-1], 1),
        (lambda x: torch.cat([x, x[:4]])[2**31 + 5], 1),
        (lambda x: torch.arange(len(x), device=DEVICE)[-1], 2**31 + 2**20 - 1),
    ],
)
def test_places_past_an_index_are_right_or_refused(long_row, use, expected):
    try:
        found = use(long_row).item()
    except RuntimeError as error:
        assert "2^31 - 1" in str(error) or "that one tensor can hold" in str(error)
    else:
        assert found == expected
