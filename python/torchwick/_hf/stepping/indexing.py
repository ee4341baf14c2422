"""Stands in for the functions through which transformers' indexers group and choose keys, while a step is recorded.

Each model's file has its own copy of them. One with other arguments is left alone, and so meets a placeholder.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchwick._decoding import indexer
from torchwick._decoding.step import Step, recorded_step
from torchwick._extension import native
from torchwick._hf.stepping.placeholders import ChosenKeys, TokenCounts


def _step_beside(tensor: Tensor, counts: Any) -> Step:
    step = recorded_step()
    assert step is not None
    TokenCounts.check(counts)
    if tensor.shape[:-1] != step.tokens.shape:
        raise native.NotRecordableError("its indexer does not take one row for each token")
    return step.on(tensor.device)


def _prepare_keys(keys: Tensor, attention_mask: Any, **kwargs: Any) -> Tensor:
    return indexer.without_padding(_step_beside(keys, attention_mask), keys)


def _prepare_groups(
    states: Tensor, attention_mask: Any, group_size: int, tail: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return indexer.in_groups(_step_beside(states, attention_mask), states, tail, group_size)


def _select_groups(
    scores: Tensor, attention_mask: Any, budget: int, group_size: int, include_tail: bool = True, **kwargs: Any
) -> Tensor:
    if budget < group_size:
        raise native.NotRecordableError("its indexer's budget is less than one group")
    return ChosenKeys.of(indexer.choose(_step_beside(scores, attention_mask), scores, budget, group_size, include_tail))


def _select_tokens(scores: Tensor, attention_mask: Any, budget: int, **kwargs: Any) -> Tensor:
    return _select_groups(scores, attention_mask, budget, group_size=1)


STAND_INS: dict[str, Callable[..., Any]] = {
    "prepare_indexer_keys": _prepare_keys,
    "prepare_compression_groups": _prepare_groups,
    "select_indexer_tokens": _select_tokens,
    "select_compression_indices": _select_groups,
}


def _arguments_of(function: Callable[..., Any]) -> list[tuple[str, Any]]:
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


def ours_in_a_step(usual: Callable[..., Any], name: str) -> Callable[..., Any]:
    ours = STAND_INS[name]
    if _arguments_of(usual) != _arguments_of(ours):
        return usual

    @functools.wraps(usual)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (usual if recorded_step() is None else ours)(*args, **kwargs)

    return choose
