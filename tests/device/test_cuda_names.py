"""What a CUDA script calls, with "webgpu" in place of "cuda"."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.support.helpers import DEVICE, assert_same, check, run_python, sample, stat


def test_events_time_work_and_streams_order_it():
    start, end = torch.webgpu.Event(enable_timing=True), torch.webgpu.Event(enable_timing=True)
    side, x = torch.webgpu.Stream(priority=-1), torch.ones(64, 64, device=DEVICE)
    start.record()
    side.wait_stream(torch.webgpu.current_stream())
    with torch.webgpu.stream(side), torch.webgpu.stream(None):
        y = x @ x
        y.record_stream(side)
    torch.webgpu.default_stream().wait_event(side.record_event())
    end.record(side)
    end.synchronize()
    assert end.query() and side.query() and not torch.webgpu.is_current_stream_capturing()
    assert start.elapsed_time(end) > 0
    assert y[0, 0].item() == 64
    assert isinstance(end, torch.webgpu.Event) and isinstance(side, torch.Stream) and side.device == y.device


def test_streams_and_events_inside_a_compiled_function():
    def function(x):
        with torch.webgpu.stream(torch.webgpu.Stream()):
            y = x * 2
        torch.webgpu.Event().record()
        return y + 1

    assert torch.compile(function)(torch.ones(2, device=DEVICE)).tolist() == [3, 3]


def test_pinned_tensors():
    source = sample(9)
    for pinned in (source.pin_memory(), torch.empty(9, pin_memory=True).copy_(source)):
        assert pinned.is_pinned() and pinned[2:].is_pinned() and pinned.pin_memory() is pinned
        assert_same(pinned.to(DEVICE, non_blocking=True).to("cpu", non_blocking=True), source)
    assert not source.is_pinned()
    assert all(batch.is_pinned() for batch in torch.utils.data.DataLoader(range(4), 2, pin_memory=True))


def test_memory_figures_come_from_the_driver():
    free, total = torch.webgpu.mem_get_info()
    assert 2**28 < free <= total == torch.webgpu.get_device_properties().total_memory < 2**42
    assert torch.webgpu.get_device_name() in torch.webgpu.memory_summary()


def test_memory_figures_keep_within_the_limit():
    code = "import torch, torchwick; x = torch.ones(2**20, device='webgpu'); print(torch.webgpu.mem_get_info())"
    assert run_python(code, TORCHWICK_MEMORY_LIMIT=str(2**24)).stdout == f"({2**24 - 2**22}, {2**24})\n"


def test_generator_states_under_all_their_names():
    states = torch.webgpu.random.get_rng_state_all()
    with torch.random.fork_rng(device_type=DEVICE):
        first = torch.rand(5, device=DEVICE)
    assert torch.rand(5, device=DEVICE).equal(first)
    assert torch.webgpu.default_generators[0].get_offset() > 0
    torch.webgpu.set_rng_state_all(states)
    assert torch.rand(5, device=DEVICE).equal(first)


def test_the_old_spelling_of_mixed_precision():
    x = torch.ones(4, 4, device=DEVICE, requires_grad=True)
    with torch.webgpu.amp.autocast():
        product = x @ x
    torch.webgpu.amp.GradScaler(init_scale=4.0).scale(product.float().sum()).backward()
    assert (product.dtype, x.grad[0, 0].item()) == (torch.float16, 32)


def test_the_default_back_end_compiles_device_tensors():
    def function(x):
        compiled = torch.compile(lambda y: (y * 2).sin() + 1, mode="max-autotune")
        return compiled(x) if x.is_webgpu else (x * 2).sin() + 1

    assert check(function, sample(9)) == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["eager", "compiled", "compiled on the cpu", "compiled inside"])
def test_checkpointing_replays_the_dropout_mask(way, reentrant):
    def square_some(x):
        return F.dropout(x.sin(), 0.5) * x

    def function(x):
        inner = torch.compile(square_some, backend="webgpu") if way == "compiled inside" else square_some
        return checkpoint(inner, x, use_reentrant=reentrant)

    x = torch.ones(64, device=DEVICE if way in ("eager", "compiled") else "cpu", requires_grad=True)
    y = (torch.compile(function, backend="webgpu") if way in ("compiled", "compiled on the cpu") else function)(x)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 64
    assert_same(x.grad, (y * (1 + 1 / x.tan())).detach().cpu())
    assert stat("dispatches") > 0


def test_compiled_checkpointing_around_attention():
    def gradient(x):
        def block(y):
            return F.scaled_dot_product_attention(y.sin(), y, y, is_causal=True).square()

        def loss(y):
            return checkpoint(block, y, use_reentrant=False).sum()

        return torch.autograd.grad((torch.compile(loss) if x.is_webgpu else loss)(x.requires_grad_()), x)

    check(gradient, sample(1, 2, 5, 8), tolerance=1e-4)


@pytest.mark.parametrize("device", [DEVICE, "cpu"])
def test_branches_and_loops(device):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda y: y + torch.ones(3, device=y.device), lambda y: y * 5, (x,))

    def loop(x):
        count = torch.zeros((), dtype=torch.long, device=x.device)
        return torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * 2), (count, x))[1]

    compiled, x = torch.compile(branch, backend="webgpu", fullgraph=True), torch.ones(3, device=device)
    assert [compiled(x).tolist(), compiled(-x).tolist(), branch(x).tolist()] == [[2] * 3, [-5] * 3, [2] * 3]
    assert torch.compile(loop, backend="webgpu", fullgraph=True)(x).tolist() == [8] * 3
    compiled(x.requires_grad_() * -1).sum().backward()
    assert x.grad.tolist() == [-5] * 3
    assert stat("dispatches") > 0
