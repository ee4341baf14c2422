"""A transformers model's side of a C++ conversation, which keeps its state between turns."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers

from torchwick._decoding import contiguous
from torchwick._extension import core
from torchwick._hf import cache
from torchwick._hf.drafts import Drafting
from torchwick._hf.forward import Forward
from torchwick._hf.generation import takes_fast_path
from torchwick._hf.slow_loop import NeedsSlowLoopError
from torchwick._weights import writable
from torchwick._weights.structure import has_tower


def offsets_of(model: Any, tokens: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """(..., 1, 1): what is added to the slots of the tokens that follow these, to give their positions."""
    positions = model._prepare_position_ids_for_generation(tokens, {"attention_mask": torch.ones_like(tokens)} | inputs)
    offsets: torch.Tensor = positions[..., -1:].cpu() - (tokens.shape[1] - 1)
    return offsets


def _check(model: Any) -> None:
    """A conversation runs none of generate(), so that must have nothing of its own to add."""
    if type(model).generate is not transformers.GenerationMixin.generate:
        raise NeedsSlowLoopError("it has a generate() of its own")
    if reason := writable.refusal_of(model):
        raise NeedsSlowLoopError(reason)
    config = model.generation_config
    if config.max_time or config.remove_invalid_values or config.cache_implementation == "quantized":
        raise NeedsSlowLoopError("its generation config has a setting that only generate() knows")
    if "position_ids" not in inspect.signature(model.forward).parameters or not takes_fast_path(model):
        raise NeedsSlowLoopError("it does not take the fast path")


class Conversation:
    """Raises NeedsSlowLoopError for a model that needs generate(). `saved` has modules from an earlier process."""

    def __init__(self, model: Any, end_tokens: list[int], drafting: Drafting | None, saved: list[bytes]) -> None:
        _check(model)
        self.models = [model, drafting.model] if drafting and drafting.model is not None else [model]
        offsets = offsets_of(model, torch.ones(1, 2, dtype=torch.long, device="cpu"), {})
        forward, drafts = Forward(model, offsets), drafting.drafts() if drafting else None
        if offsets.any() or forward.has_unknown_code or (has_tower(model) and not forward.caches_its_keys):
            raise NeedsSlowLoopError("it must prefill its prompts in its own way")
        self.forward, self.options = (
            forward,
            {
                "end_tokens": end_tokens,
                "rope_changes_at": forward.rope_changes_at,
                "restarts_after": forward.restarts_after,
            },
        )
        config = contiguous.config_for(forward, 1, drafts)
        config.is_lockstep, config.has_few_buckets, config.snapshots = True, True, core.SNAPSHOTS
        state = contiguous.states_for(forward, config, drafts, may_forget=True)[0]
        config.rings = [f"@{name}" for name, (each, _) in state.contiguous_caches().items() if each.layout.ring]
        with_penalties, ends = core.Sampling(repetition_penalty=2), end_tokens if config.is_recurrent else []
        variables = contiguous.variables_for(config, forward.device, drafts, with_penalties, ends)
        for each, module in zip([forward, drafts and drafts.model], saved, strict=False):
            assert isinstance(each, Forward)
            each.saved_module = module
        self.plans = contiguous.plans_for(forward, config, state, drafts, variables, tuple(offsets.shape[:-2]))
        self.core = self.plans.conversation(core.GeneratorOptions(**self.options))  # type: ignore[arg-type]

    def prefill_eagerly(self, tokens: list[int], known: int, prefill: Callable[[Any], object]) -> None:
        """The state holds the `known` first of these tokens. `prefill` adds the rest to a transformers cache."""
        target, *drafters = (part.state for part in self.plans.parts)

        def write() -> None:
            filled = transformers.DynamicCache(config=self.models[0].config)
            if known:
                cache.move_into(filled, target.of_first_row(), known)
            prefill(filled)
            cache.read_from(filled, target.of_first_row(), may_forget=True)
            # A head never writes these slots, and they may share a tile with those that it does.
            for own in [each for state in drafters for each in state.caches.values()]:
                count = min(len(tokens) - known, own.tensors[0].shape[2])
                own.write(len(tokens), *(torch.zeros_like(each[:, :, :count]) for each in own.tensors))

        self.core.fill(tokens, write)

    def trace_usual_plans(self) -> None:
        for key, input_bytes in self.core.usual_plans():
            if not self.plans.instances[key.of_drafter].has(key.name):
                self.plans.trace(key, input_bytes)
