"""The arithmetic of chunks, buckets, cache growth and windows, swept over batch sizes and the lengths at every edge.

The model is a toy, so that its right tokens can be worked out exactly. Each one follows from the sum of all the values
that each head can see, so one lost or overwritten slot changes the reply.
"""

import random

import pytest
import torch
from helpers import DEVICE, stat
from torchwick._decoding import decoder, reader, state
from torchwick._decoding.drafters import Drafter
from torchwick._decoding.drafting import DraftingDecoder, Drafts
from torchwick._decoding.sampling import Settings
from torchwick._decoding.sizes import round_up_coarsely
from torchwick._extension import native

VOCABULARY, HEADS, DEPTH = 13, 2, 4


class Summing:
    """It has a layer of keys for each of `windows`."""

    device = torch.device(DEVICE, 0)
    vocabulary = VOCABULARY
    context = rope_changes_at = rereads_after = None
    keeps_plans = False

    def __init__(self, windows):
        self.windows, self._plans = windows, {}
        self.layer_devices = dict.fromkeys(range(len(windows)), self.device)

    def shapes(self):
        return {
            state.Name(layer, state.KeysShape): state.KeysShape(HEADS, DEPTH, DEPTH, torch.float32, window)
            for layer, window in enumerate(self.windows)
        }

    def forward(self, step, cache):
        # No value is zero, and the heads differ.
        heads = torch.arange(1, HEADS + 1, device=DEVICE)[:, None, None]
        values = (step.tokens[:, None, :, None] + heads).float().expand(-1, -1, -1, DEPTH).contiguous()
        total = 0
        for part in cache.parts.values():
            zeros = torch.zeros_like(values)
            means = part.attend(step, zeros, (zeros, values), native.Scoring(scale=1.0))
            first, end = step.visible_slots(part.shape.window)
            total = total + (means[..., 0] * (end - first)).round().sum(1)
        kept = total if step.last is None else total.index_select(1, step.last)
        return -(kept.flatten()[:, None] % VOCABULARY - torch.arange(VOCABULARY, device=DEVICE)).abs()

    def plan(self, kind, sizes, function, arguments):
        if (kind, sizes) not in self._plans:
            options = native.DECODE if sizes is None else native.PREFILL
            self._plans[kind, sizes] = native.Recording(function, arguments, options=options)
        return self._plans[kind, sizes]


def expected_reply(text, windows, count):
    text = list(text)
    for _ in range(count):
        seen = [token for window in windows for token in text[-(window or len(text)) :]]
        text.append(sum(token + head for token in seen for head in range(1, HEADS + 1)) % VOCABULARY)
    return text[-count:]


def check(rows, length, count, windows, chance, drafts=None):
    prompt = torch.tensor([[chance.randrange(VOCABULARY) for _ in range(length)] for _ in range(rows)])
    starts = torch.tensor([[chance.choice([0, chance.randrange(length)]) if row else 0] for row in range(rows)])
    request = decoder.Request(prompt, length, starts, -starts, Settings(False), length + count, [], None, False)
    prefill = reader.Reader(Summing(windows), starts, -starts, may_forget=True)
    loop = DraftingDecoder(prefill, request, drafts) if drafts else decoder.Decoder(prefill, request)
    loop.prepare(0)
    loop.read_prompt(prompt)
    expected = [expected_reply(row[start:].tolist(), windows, count) for row, start in zip(prompt, starts, strict=True)]
    assert loop.run(None).tolist() == expected, f"{rows} rows of {length} tokens and {count} more, windows {windows}"


def widest_step(rows):
    starts = torch.zeros(rows, 1, dtype=torch.long)
    return reader.Reader(Summing([None]), starts, starts, may_forget=True).state.batch.widest_step


def edges(rows):
    """Lengths at which a chunk, a bucket or the cache is full."""
    width = widest_step(rows)
    buckets = {round_up_coarsely(count, 8) for count in range(1, width + 1)}
    return sorted({512, 1024, *(whole * width + tail for whole in (0, 1, 512 // width) for tail in buckets)})


@pytest.mark.parametrize("rows", range(1, 65))
def test_no_chunk_reaches_past_the_cache_or_a_windows_spare_slots(rows):
    """For every length up to two caches' worth. No plan is made."""
    starts = torch.zeros(rows, 1, dtype=torch.long)
    prefill = reader.Reader(Summing([None]), starts, starts, may_forget=True)
    width = prefill.state.batch.widest_step
    for known in (0, 1, width - 1, 300):
        for length in range(known + 1, 1100):
            last_two = range(known, length, width)[-2:]
            ends = [first + prefill._padded(min(width, length - first)) for first in last_two]
            assert length <= max(ends) <= prefill.slots_to_read(known, length)
    assert all(count <= prefill._padded(count) <= width for count in range(1, width + 1))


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
def test_drafts_across_a_growing_cache_and_round_a_ring(length, has_drafter):
    """The drafter lacks a layer, so some of its drafts are wrong."""
    drafts = Drafts(3, Drafter(Summing([None]), 0) if has_drafter else None, {}, adapts=False)
    check(1, length, 24, [None, 64], random.Random(length), drafts)
    assert stat("drafts_checked") > 0
