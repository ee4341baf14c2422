import pytest
import torch
import torch.nn.functional as F

from tests.support.helpers import DEVICE, assert_same, check, sample, stat

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool]


@pytest.mark.parametrize("dtype", DTYPES)
def test_gathers(dtype):
    def gathers(x, rows, grid):
        x = x.transpose(0, 1)
        advanced = x[rows], x[:, rows - 3], x[rows[:, None], :, rows], x[rows, rows.cpu()]
        return x.index_select(1, rows.int()), x.gather(2, grid), x.flip(0, 2), x.roll(2, 1), *advanced

    check(gathers, sample(5, 6, 7, dtype=dtype), torch.tensor([4, 0, 4]), torch.randint(0, 7, (4, 5, 9)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_scatters(dtype):
    def scatters(x, source, rows):
        put = x.clone()
        put[rows, 1:] = source[:, 1:]
        put[-rows, rows] = 1
        spread = rows[:, None].expand(3, 7)
        return (
            put,
            x.index_copy(0, rows, source),
            x.scatter(0, spread, source),
            x.scatter(0, spread, 1),
            x.index_fill(1, rows, 0),
        )

    check(scatters, sample(5, 7, dtype=dtype), sample(3, 7, dtype=dtype), torch.tensor([3, 1, 2]))


def test_repeated_indices_write_one_whole_value():
    source = torch.tensor([1.0, 6.0]).repeat(500).bfloat16().to(DEVICE)
    target = torch.zeros(2, dtype=torch.bfloat16, device=DEVICE)
    target.scatter_(0, torch.zeros(1000, dtype=torch.int64, device=DEVICE), source)
    assert target.tolist() in ([1, 0], [6, 0])


def test_one_value_from_the_cpu_is_put_at_every_index():
    check(lambda x, index: x.index_put((index,), torch.tensor([2.0])), sample(5), torch.tensor([1, 3]))


def test_masks():
    def masked(x):
        filled = x.clone()
        filled[x > 0] = 9
        filled[x[:, 0] > 0] += 1
        return filled, x[x > 0], x.masked_select(x < 0), (x > 1).nonzero(), (x > 99).nonzero()

    check(masked, sample(6, 11))


@pytest.mark.parametrize("count", [2, 4, 9])
@pytest.mark.parametrize("dtype", DTYPES)
def test_concatenation(count, dtype):
    def joined(*parts):
        return (
            torch.cat(parts, 1),
            torch.stack([part[:, 0] for part in parts], 2),
            torch.cat([parts[0].float(), parts[0]]),
        )

    check(joined, *(sample(3, 1 + k, 5, dtype=dtype) for k in range(count)))


def test_triangles_padding_and_repeats():
    check(
        lambda x: (x.tril(), x.triu(2), x.clone().tril_(-1), F.pad(x, (1, 2), value=3), x.repeat(2, 1, 3)),
        sample(2, 5, 6),
    )


def test_a_table_larger_than_one_binding():
    table = torch.zeros(151936, 448, dtype=torch.float32)
    rows = torch.tensor([0, 74897, 74898, 75000, 149797, 151935, 50645, 101290])
    table[rows] = sample(8, 448)

    def uses(table, rows, x):
        looked_up, product = F.embedding(rows, table), F.linear(x, table)
        table.index_copy_(0, rows.flip(0), looked_up)
        return looked_up, product, table.mul_(2)[rows], table.sum(0), product @ table

    check(uses, table, rows, sample(1, 448), tolerance=1e-3)


@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (5, -13, 29), (4, 0, 0), (1, 3, 4)])
@pytest.mark.parametrize("count", [0, 1, 300])
def test_histograms_of_integers(bins, low, high, count):
    values = sample(count, 2, dtype=torch.int32)[:, 1:]
    assert_same(values.to(DEVICE).histc(bins, low, high), values.double().histc(bins, low, high).int())
    assert stat("dispatches") > 0


def test_a_mask_over_millions_of_elements():
    check(lambda image: (image[image > 2], (image > 3).nonzero()), sample(2049, 2048))
