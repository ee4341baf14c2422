import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend
from torchwick._extension import native

from tests.support.attention import attend, heads
from tests.support.helpers import DEVICE, FLOATS, TOLERANCES, assert_same, check, moved, sample, traced, with_gradients
from tests.support.kernel_choice import running

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 77), (1, 700), (37, 37)])
def test_grouped_attention_is_one_kernel(dtype, queries, keys):
    dispatches = check(lambda *qkv: attend(*qkv, is_causal=queries > 1), *heads(queries, keys, dtype=dtype))
    assert dispatches <= 2


@pytest.mark.parametrize(("depth", "query_heads"), [(4, 2), (80, 2), (128, 20), (256, 4), (6, 2)])
def test_head_sizes_and_group_sizes(depth, query_heads):
    check(lambda *qkv: attend(*qkv, scale=0.1), *heads(1, 150, depth, query_heads=query_heads))


@pytest.mark.parametrize(("queries", "keys"), [(5, 40), (1, 600), (20, 300), (45, 1100)])
def test_masks_with_gaps_padding_and_empty_rows(queries, keys):
    mask = sample(2, 1, queries, keys, dtype=torch.bool)
    mask[0, :, :, : keys // 2] = False
    mask[0, :, :, -5:] = False
    mask[1, :, 0] = False
    check(attend, *heads(queries, keys), mask)
    check(attend, *heads(queries, keys), sample(6, queries, keys).masked_fill(~mask[0], float("-inf")))


@pytest.mark.parametrize(("depth", "value_depth"), [(128, 128), (80, 80), (32, 256)])
def test_head_sizes_with_many_queries(depth, value_depth):
    query, key, _ = heads(70, 70, depth, query_heads=2, key_heads=1)
    check(lambda *qkv: attend(*qkv, is_causal=True), query, key, sample(2, 1, 70, value_depth))


@pytest.mark.parametrize(("depth", "value_depth"), [(40, 40), (30, 260), (512, 512)])
def test_any_head_takes_the_tiled_kernels_and_has_gradients(depth, value_depth):
    query, key, _ = heads(70, 50, depth, query_heads=2, key_heads=1)
    with running("attention_rows" if native.describe_kernels(0)["profile"] == "software" else "attention_tiled"):
        check(attend, query, key, sample(2, 1, 50, value_depth), sample(70, 50), tolerance=1e-4)
    check(with_gradients(attend), query, key, sample(2, 1, 50, value_depth), tolerance=1e-4)


def test_a_row_of_lowest_floats_attends_evenly():
    check(attend, *heads(3, 9), torch.full((3, 9), torch.finfo(torch.float32).min))


def test_large_scores_do_not_overflow():
    query, key, value = heads(2, 300)
    check(attend, query * 50, key, value, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys"), [(1, 77), (1, 700), (9, 77), (70, 77)])
def test_a_nan_in_a_key_reaches_the_queries_that_see_it(dtype, queries, keys):
    query, key, value = heads(queries, keys, 64, dtype)
    key[1, 0, keys - 2, 3] = torch.nan
    output = attend(*(each.to(DEVICE) for each in (query, key, value))).cpu()
    assert output[1, :3].isnan().all()
    assert output[1, 3:].isfinite().all() and output[0].isfinite().all()


def test_gradients():
    def gradients(*qkv):
        qkv = [tensor.requires_grad_() for tensor in qkv]
        return torch.autograd.grad(attend(*qkv, is_causal=True).square().sum(), qkv)

    check(gradients, *heads(9, 9), tolerance=1e-4)


def test_more_keys_than_a_software_loop():
    check(attend, *heads(1, 140000, depth=8, query_heads=2, key_heads=1))


def test_dropout_drops_weights():
    query, key, value = (tensor.to(DEVICE) for tensor in heads(40, 40))
    kept = attend(query, key, torch.ones_like(value), dropout_p=0.5)
    assert kept.std() > 0.1
    assert abs(kept.mean() - 1) < 0.1


@pytest.mark.parametrize(
    ("batch", "queries", "pages"), [(3, 1, 4), (2, 1, 50), (2, 5, 4), (1, 21, 5), (1, 9, 50), (1, 40, 9)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_paged_keys_with_an_append(kernels, batch, queries, pages, dtype):
    heads, length, depth = 2, 12, 16
    table = torch.randperm(batch * heads * pages + 3)[3:].view(batch, heads, pages)
    caches = [sample(table.numel() + 3, length, depth, dtype=dtype) for _ in range(2)]
    query, new = sample(batch, 3 * heads, queries, depth, dtype=dtype), sample(2, batch * heads * queries, depth)
    slots = torch.randint(5, pages * length - queries, (batch, 1, 1)) + torch.arange(queries)
    rows = table.gather(2, slots.expand(-1, heads, -1) // length) * length + slots % length

    def append(keys, values, rows, new):
        for cache, part in zip((keys, values), new, strict=True):
            cache.view(-1, depth).index_copy_(0, rows.flatten(), part.to(dtype))

    def step(output, keys, values, rows, new, query, table, slots):
        append(keys, values, rows, new)
        pages = keys.view(-1, depth), values.view(-1, depth), table * length, length
        output.copy_(native.attend_paged(query, *pages, torch.full_like(slots, 3), slots + 1, native.Scoring(0.25)))

    tensors = moved([torch.empty_like(query), *caches, rows, new, query, table.int(), slots], DEVICE)
    traced(step, *tensors)()
    append(*caches, rows, new)
    visible = (torch.arange(pages * length) >= 3) & (torch.arange(pages * length) <= slots[..., None])
    keys, values = (cache[table].flatten(2, 3).float() for cache in caches)
    expected = torch.nn.functional.scaled_dot_product_attention(query.float(), keys, values, visible, enable_gqa=True)
    assert_same(tensors[:3], [expected.to(dtype), *caches])


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1), (torch.bfloat16, 1e-9), (torch.float16, 1)])
@pytest.mark.parametrize("masked", [False, True])
def test_gradients_across_chunks_keep_their_precision_at_any_size(dtype, size, masked):
    """One masked row sees no key, and one sees all of them evenly."""
    inputs, slopes = heads(270, 270, 16, dtype=dtype), sample(2, 6, 270, 16, dtype=dtype) * size
    mask = torch.zeros(270, 270).masked_fill(sample(270, 270, dtype=torch.bool), float("-inf"))
    mask[3], mask[260] = float("-inf"), torch.finfo(dtype).min if dtype == torch.float32 else 0

    def gradients(device, dtype):
        qkv = [each.detach().to(device, dtype).requires_grad_() for each in inputs]
        with torch.nn.attention.sdpa_kernel(SDPBackend.MATH) if device == "cpu" else contextlib.nullcontext():
            output = attend(*qkv, mask.to(device, dtype)) if masked else attend(*qkv, is_causal=True)
        return [each.float() / size for each in torch.autograd.grad(output, qkv, slopes.to(device, dtype))]

    assert_same(gradients(DEVICE, dtype), gradients("cpu", torch.float32), 3 * TOLERANCES[dtype])
