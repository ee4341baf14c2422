"""The vLLM runner's paged decode step, around transformers' model so that it runs without vLLM."""

import functools
import random
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from models import random_tokens
from setups import BATCH, NEW_TOKENS, PROMPT, Figures, Setup

_BLOCK_SIZE = 64


def _attend(module: Any, *heads: Any, layout: Any, caches: list, scaling: float, **_: Any) -> tuple[torch.Tensor, None]:
    query, key, value = (each[0].transpose(0, 1) for each in heads[:3])
    return layout.attend(query, key, value, caches[module.layer_idx], scaling, None)[None], None


def paged_decode(setup: Setup) -> Figures:
    """A step is what the runner's is: building and uploading the inputs, the plan, and one readback."""
    from torchwick._decoding.paging import Layout
    from torchwick._decoding.plans import Plans
    from torchwick._vllm.passes import Passes, Span

    transformers.AttentionInterface.register("paged", _attend)
    model, plans, each = setup.model(), Plans(), -(-(PROMPT + NEW_TOKENS) // _BLOCK_SIZE)
    config = model.config
    config._attn_implementation = "paged"
    passes = Passes(
        SimpleNamespace(
            scheduler_config=SimpleNamespace(max_num_batched_tokens=2048, max_num_seqs=BATCH),
            model_config=SimpleNamespace(max_model_len=config.max_position_embeddings),
            cache_config=SimpleNamespace(block_size=_BLOCK_SIZE),
        )
    )
    blocks = random.Random(0).sample(range(1, 1 + BATCH * each), BATCH * each)
    shape = 2, len(blocks) + 1, config.num_key_value_heads, _BLOCK_SIZE, config.head_dim
    caches = [[*map(torch.clone, torch.zeros(shape, dtype=setup.dtype, device="webgpu"))] for _ in model.model.layers]

    def forward(table: torch.Tensor, columns: torch.Tensor, logits: torch.Tensor, best: torch.Tensor) -> None:
        tokens, positions, own_blocks, bases, _ = columns
        paging = {"layout": Layout(table, bases, positions, own_blocks), "caches": caches}
        options = {"use_cache": False, "logits_to_keep": len(logits), **paging}
        logits.copy_(model(tokens[None].long(), position_ids=positions[None].long(), **options).logits[0])
        best.copy_(logits.argmax(-1))

    def step(tokens: list[int], start: int, batch: int, waits: bool = True) -> torch.Tensor:
        logits, best = torch.empty(batch, config.vocab_size, device="webgpu"), torch.empty(batch, device="webgpu")
        for current in passes.plan([Span(tokens, start, blocks[row * each :][:each], 0) for row in range(batch)]):
            plans.run(forward, *passes.inputs(current), logits, best)
        if waits:
            best.cpu()
        return logits

    def decode(batch: int, waits: bool) -> None:
        for position in range(PROMPT, PROMPT + NEW_TOKENS):
            step([1], position, batch, waits)

    (prompt,), figures = random_tokens(PROMPT).tolist(), {}
    step(prompt[:-1], 0, BATCH)
    for batch in (1, BATCH):
        figures |= setup.check(step(prompt[-1:], PROMPT - 1, batch)[-1], PROMPT)
        # vLLM needs each token before it schedules the next step; `generate()` does not.
        for waits, label in ((True, ""), (False, " without the readback")):
            seconds = setup.warm_seconds(functools.partial(decode, batch, waits))
            figures[f"batch {batch}{label}, tok/s"] = batch * NEW_TOKENS / seconds
    return figures
