"""A step that repeats finds its bind groups, and a long one is encoded ahead. Neither may change a result."""

import random

import pytest
import torch
from torchwick._extension import native

from tests.support.helpers import DEVICE, assert_same, moved, sample, stat


def long_step(state, weight, table, index):
    """Its mutation shows a batch that runs twice, early or never."""
    x = state + table[index]
    for _ in range(60):
        x = x + 0.02 * (x @ weight).tanh()
    return state.copy_(x) * 2


def operands():
    return [sample(1, 8), sample(8, 8), sample(5, 8), torch.tensor([1])]


@pytest.fixture
def step():
    return torch.compile(long_step, backend="webgpu", fullgraph=True)


def test_a_repeated_plan_is_encoded_ahead(step):
    on_cpu = operands()
    on_device = moved(on_cpu, DEVICE)
    for _ in range(5):
        torch.webgpu.reset_stats()
        before = native.encoded_ahead()
        assert_same(step(*on_device), long_step(*on_cpu), 1e-4)
    assert native.encoded_ahead() - before == stat("dispatches") >= 60


def test_work_between_the_repeats_keeps_its_order(step):
    on_cpu, draw = operands(), random.Random(0)
    on_device, before = moved(on_cpu, DEVICE), native.encoded_ahead()
    results, expected = torch.zeros(120, 1, 8, device=DEVICE), torch.zeros(120, 1, 8)
    for turn in range(120):
        action, place = draw.choice(["none", "op", "upload", "replace", "free"]), draw.randrange(3)
        new = sample(*on_cpu[place].shape)
        for tensors, device in ((on_cpu, "cpu"), (on_device, DEVICE)):
            if action == "op":
                tensors[place].mul_(0.5)
            elif action == "upload":
                tensors[place].copy_(new)
            elif action == "replace":
                tensors[place] = new.to(device, copy=True)
        if action == "free" and place == 0:
            torch.webgpu.empty_cache()
        expected[turn], results[turn] = long_step(*on_cpu), step(*on_device)
    assert_same(results, expected, 1e-3)
    assert native.encoded_ahead() > before


def test_a_bad_index_is_reported_from_commands_encoded_ahead(step):
    on_device = moved(operands(), DEVICE)
    for _ in range(4):
        step(*on_device).cpu()
    on_device[3].fill_(5)
    with pytest.raises(IndexError):
        step(*on_device).cpu()


def test_an_eager_step_gets_the_same_buffers_each_time():
    x = sample(8).to(DEVICE)

    def eager_step(order):
        parts = [x * number for number in range(12)]
        total = torch.stack(parts).sum().item()
        for number in order:
            parts[number] = None
        return total

    # A sweep during the first step may drop a bind group that it shared with a plan that is gone.
    eager_step(range(12))
    first, before = eager_step(range(12)), native.bind_groups_made()
    assert {eager_step(random.Random(seed).sample(range(12), 12)) for seed in range(5)} == {first}
    assert native.bind_groups_made() == before
