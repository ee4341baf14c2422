"""Proposes tokens with an EAGLE-3 head, which reads a token together with the target's states for the one before."""

from dataclasses import replace
from typing import Any

from torchwick._vllm.forward import Forward
from torchwick._vllm.passes import Span
from torchwick._vllm.requests import Request
from torchwick._vllm.sampler import Sampler


class Drafter:
    def __init__(self, config: Any, forward: Forward, sampler: Sampler) -> None:
        self._forward, self._sampler = forward, sampler
        self._count: int = config.speculative_config.num_speculative_tokens
        self._block_size: int = config.cache_config.block_size
        self._context = min(
            config.model_config.max_model_len, config.speculative_config.draft_model_config.max_model_len
        )

    def propose(self, scheduled: dict[str, tuple[Request, Span]], answered: set[str]) -> dict[str, list[int]]:
        """Follows the target through each span, up to a rejected draft, and goes on from the `answered` ones."""
        spans, going_on = {}, []
        for name, (request, span) in scheduled.items():
            end = min(span.end, len(request.tokens) - 1, self._context)
            if end > span.start:
                spans[name] = replace(span, tokens=request.tokens[span.start + 1 : end + 1])
                if name in answered and end == len(request.tokens) - 1:
                    going_on.append(name)
        self._forward.run_draft(list(spans.values()))

        drafts: dict[str, list[int]] = {name: [] for name in going_on}
        while going_on:
            rows = [spans[name].row + len(spans[name].tokens) - 1 for name in going_on]
            for name, row, token in zip(going_on, rows, self._sampler.best(rows), strict=True):
                drafts[name].append(token)
                spans[name] = Span([token], spans[name].end, spans[name].blocks, row)
            going_on = [name for name in going_on if len(drafts[name]) < self._count and self._has_room(spans[name])]
            self._forward.run_draft([spans[name] for name in going_on])
        return drafts

    def _has_room(self, span: Span) -> bool:
        return span.end <= min(self._context, len(span.blocks) * self._block_size)

    def warm_up(self) -> None:
        self._sampler.warm_up([])
