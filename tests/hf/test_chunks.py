"""Chunks, cache growth and windows on the device, over batch sizes and the lengths at every edge.

The model is a toy, so that its right tokens can be worked out exactly. Each one follows from the sum of all the values
that each head can see, so one lost or overwritten slot changes the reply.
"""

import random
from types import MappingProxyType

import pytest
import torch
from torchwick._decoding.contiguous import Drafts
from torchwick._decoding.generation import Generation, Prompts
from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.model import Outputs
from torchwick._decoding.state import Name
from torchwick._extension import core, native

from tests.support.helpers import DEVICE, stat

VOCABULARY, HEADS, DEPTH = 13, 2, 4


class Summing:
    """It has a layer of keys for each of `windows`."""

    device = torch.device(DEVICE, 0)
    vocabulary = VOCABULARY
    context = rope_changes_at = restarts_after = None
    keeps_plans = needs_lockstep = False
    cross_caches = MappingProxyType({})

    def __init__(self, windows, module=None):
        self.module = module or native.Module({})
        self.layer_devices = dict.fromkeys(range(len(windows)), self.device)
        self.shapes = {
            Name(layer, KVShape): KVShape(HEADS, DEPTH, DEPTH, torch.float32, window)
            for layer, window in enumerate(windows)
        }
        # No value is zero, and the heads differ.
        self.heads = torch.arange(1, HEADS + 1, device=DEVICE)[:, None, None]

    def forward(self, step, parts, extras):
        values = (step.tokens[:, None, :, None] + self.heads).float().expand(-1, -1, -1, DEPTH).contiguous()
        total = 0
        for part in parts.values():
            zeros = torch.zeros_like(values)
            means = part.attend(step, zeros, (zeros, values), native.Scoring(scale=1.0))
            first, end = step.slots.visible(part.shape.window)
            total = total + (means[..., 0] * (end - first)).round().sum(1)
        kept = total if extras.logits_at is None else total.index_select(1, extras.logits_at)
        return Outputs(-(kept[..., None] % VOCABULARY - torch.arange(VOCABULARY, device=DEVICE)).abs())

    def module_for(self, layout):
        return self.module, lambda key, trace: trace(False)


def expected_reply(text, windows, count):
    text = list(text)
    for _ in range(count):
        seen = [token for window in windows for token in text[-(window or len(text)) :]]
        text.append(sum(token + head for token in seen for head in range(1, HEADS + 1)) % VOCABULARY)
    return text[-count:]


def check(rows, length, count, windows, chance, drafts=None, model=None):
    prompt = torch.tensor([[chance.randrange(VOCABULARY) for _ in range(length)] for _ in range(rows)])
    starts = torch.tensor([[chance.choice([0, chance.randrange(length)]) if row else 0] for row in range(rows)])
    prompts = Prompts(prompt, length, starts, -starts, [core.Sampling()] * rows, length + count)
    loop = Generation(model or Summing(windows), prompts, drafts)
    loop.prepare(0)
    loop.prefill(0)
    expected = [expected_reply(row[start:].tolist(), windows, count) for row, start in zip(prompt, starts, strict=True)]
    assert loop.run(None).tolist() == expected, f"{rows} rows of {length} tokens and {count} more, windows {windows}"


def widest_step(rows):
    return core.Config(sequences=rows).widest_chunk


def edges(rows):
    """Lengths at which a chunk, a bucket or the cache is full."""
    width = widest_step(rows)
    buckets = {core.round_up_coarsely(count, 8) for count in range(1, width + 1)}
    return sorted({512, 1024, *(whole * width + tail for whole in (0, 1, 512 // width) for tail in buckets)})


@pytest.mark.parametrize(("rows", "length", "count"), [(3, 504, 8), (7, 508, 4), (3, 1010, 8), (5, 480, 40)])
def test_prompts_that_nearly_fill_the_cache(rows, length, count):
    """A window of 24 and a chunk of 168 fill a ring exactly."""
    check(rows, length, count, [None, 24, 56], random.Random(0))


def sweep(rows, seed):
    chance, width = random.Random(seed), widest_step(rows)
    length = max(chance.choice(edges(rows)) + chance.choice([-1, 0, 1]), 1)
    to_full = -length % 512
    count = chance.choice([2, 9, *(to_full + more for more in (0, 1, 2) if 0 < to_full < 40)])
    fills_a_ring = -width % 64 + 64 * chance.randrange(1, 4)
    check(rows, length, count, [None, chance.choice([2, 7, 600]), fills_a_ring + chance.choice([0, 1])], chance)


@pytest.mark.parametrize("rows", [1, 2, 3, 6, 7, 9, 21, 33, 64])
def test_replies_at_the_edges(rows):
    for seed in range(2):
        sweep(rows, 100 * rows + seed)
    assert stat("dispatches") > 0


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("rows", range(1, 65))
def test_replies_at_the_edges_for_every_batch_size(rows):
    for seed in range(2, 10):
        sweep(rows, 100 * rows + seed)


@pytest.mark.parametrize("has_drafter", [False, True])
@pytest.mark.parametrize("length", [500, 509, 1020])
@pytest.mark.parametrize("rows", [1, 5])
def test_drafts_across_a_growing_cache_and_round_a_ring(rows, length, has_drafter):
    """The drafter lacks a layer, so some of its drafts are wrong."""
    drafts = Drafts(3, Summing([None]) if has_drafter else None, adapts=False)
    check(rows, length, 24, [None, 64], random.Random(length), drafts)
    assert stat("drafts_checked") > 0


def test_a_saved_module_runs_with_its_own_constants_and_traces_nothing():
    model, windows = Summing([None, 7]), [None, 7]
    check(2, 30, 9, windows, random.Random(0), model=model)
    saved = model.module.save({})

    opened = Summing(windows, native.Module({}, saved))
    opened.forward = opened.heads = None
    assert opened.module.programs() == model.module.programs()
    check(2, 27, 12, windows, random.Random(1), model=opened)
    with pytest.raises(RuntimeError, match="damaged"):
        native.Module({}, saved[:-1])


def test_a_buffer_of_another_type_is_refused_by_name():
    instance, kept = native.Instance(native.Module({}), Summing.device), torch.ones(4, device=DEVICE)
    instance.bind("counts", kept)
    instance.trace("double", lambda _: kept.mul_(2))
    for other in (torch.ones(8, device=DEVICE), torch.ones(4, dtype=torch.int32, device=DEVICE)):
        instance.bind("counts", other)
        with pytest.raises(RuntimeError, match='"counts" is 16 bytes of f32'):
            instance.run("double")
    instance.bind("counts", other := torch.full((4,), 3.0, device=DEVICE))
    instance.run("double")
    assert (other.tolist(), kept.tolist()) == ([6] * 4, [1] * 4)
