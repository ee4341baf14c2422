"""Translates vLLM's config into that of a session, and sets one up."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group

from torchwick._decoding.plans import Part, Plans, new_module
from torchwick._decoding.state import State, costs_its_reach, is_recurrent
from torchwick._decoding.variables import Variables
from torchwick._extension import core
from torchwick._hf import drafts
from torchwick._vllm.models.served import Served
from torchwick._vllm.plugin.snapshots import snapshots_for
from torchwick._vllm.runner import ranks

# Each batch of so many rows reads the output layer again. More would take too much memory.
_FEWEST_LOGITS, _MOST_LOGITS = 64, 128


def config_for(config: Any, models: Sequence[Served], sequences: int) -> core.Config:
    """It lacks the count of tables, which vLLM settles later."""
    speculation, parallel, marks = config.speculative_config, config.parallel_config, config.reasoning_config
    most_drafts = min(config.num_speculative_tokens, core.MOST_DRAFTS)
    made = core.Config(
        sequences=sequences,
        vocabulary=config.model_config.get_vocab_size(),
        batch_tokens=config.scheduler_config.max_num_batched_tokens,
        context=config.model_config.max_model_len,
        block_size=config.cache_config.block_size,
        is_encoder=not models[0].shapes,
        is_recurrent=is_recurrent(models[0].shapes),
        costs_its_reach=costs_its_reach(*(each.shapes for each in models)),
        snapshots=snapshots_for(sequences),
        samples=get_pp_group().is_last_rank and config.model_config.runner_type != "pooling",
        projected_rows=core.token_bucket(min(max(sequences * (most_drafts + 1), _FEWEST_LOGITS), _MOST_LOGITS)),
        has_replicas=parallel.data_parallel_size > 1,
        most_drafts=most_drafts,
        # Each rank would go by its own clock.
        adapts_drafts=drafts.adapts() and parallel.world_size_across_dp == 1,
    )
    if len(models) > 1:
        made.draft_method, made.drafter_context = core.DraftMethod.HEAD, speculation.draft_model_config.max_model_len
    elif speculation:
        made.draft_method = core.DraftMethod.LOOKUP
        made.shortest_match, made.longest_match = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    if marks and marks.enabled:
        made.thought_start, made.thought_end = marks.reasoning_start_token_ids, marks.reasoning_end_token_ids
        made.natural_thought_end = marks.natural_reasoning_end_token_ids or []
    return made


def sampler_bytes(config: core.Config) -> int:
    """Its tallies, its logits, and the copy of those for log probabilities."""
    return config.samples * config.vocabulary * (2 * (config.sequences + 1) + 8 * config.projected_rows)


def plans_for(
    config: core.Config, models: Sequence[Served], states: Sequence[State], dtype: torch.dtype, saved: Sequence[bytes]
) -> Plans:
    """`saved` has each model's module from an earlier process, or no bytes."""
    device, (target, *heads) = torch.device("webgpu"), models
    variables = Variables.of(config, device, config.projected_rows, keeps_logits=True, penalizes=True)
    variables.hidden = torch.zeros(config.batch_tokens + 1, target.width, dtype=dtype, device=device)
    for head in heads:
        width = head.module.joiner.features if hasattr(head.module, "joiner") else head.width
        variables.features = torch.zeros(config.batch_tokens + 1, width, dtype=dtype, device=device)
        variables.draft_features = torch.zeros(config.projected_rows, width, dtype=dtype, device=device)
    parts = [
        Part(ranks.Stage(model), state, new_module(model.module, module))
        for model, state, module in zip(models, states, saved, strict=True)
    ]
    agree = ranks.first_ranks_tokens if get_tp_group().world_size > 1 else None
    return Plans(config, variables, parts[0], parts[1] if heads else None, agree)
