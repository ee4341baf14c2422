"""What a rank exchanges with the others outside its model's layers. Each exchange is a host call in a plan."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group, get_pp_group, get_tp_group

from torchwick._decoding.model import Extras, Outputs
from torchwick._decoding.step import Step
from torchwick._extension import native
from torchwick._vllm.models.served import Served


def _receive(_: Tensor, wanted: Tensor) -> None:
    wanted.copy_(get_pp_group().recv_tensor_dict()["relayed"])


def _send(given: Tensor, _: Tensor) -> None:
    get_pp_group().send_tensor_dict({"relayed": given.clone()})


class Stage:
    """A served model as a session sees it. In a pipeline, it takes from the stage before and gives to the next."""

    def __init__(self, model: Served) -> None:
        self._model = model

    def forward(self, step: Step, parts: Mapping[Any, Any], extras: Extras) -> Outputs:
        stages, count, relayed = get_pp_group(), step.tokens.numel(), {}
        for name, row in {} if stages.is_first_rank else self._model.relayed.items():
            relayed[name] = native.call_on_host(
                _receive, step.tokens.new_zeros(1, dtype=row.dtype), [count, *row.shape[1:]]
            )
        # vLLM wraps a few helpers in torch.compile.
        with torch.compiler.set_stance("force_eager"):
            outputs = self._model.forward(step, parts, extras, relayed)
        if not stages.is_last_rank:
            for name in self._model.relayed:
                native.call_on_host(_send, outputs[name], [1])
            return Outputs()
        hidden, features = outputs["hidden"], outputs.get("features", outputs["hidden"])
        return Outputs(None, *(each.unflatten(0, step.tokens.shape) for each in (hidden, features)))

    def logits(self, hidden: Tensor) -> Tensor:
        with torch.compiler.set_stance("force_eager"):
            return self._model.logits(hidden)


def first_ranks_tokens(tokens: Tensor) -> Tensor:
    def broadcast(given: Tensor, wanted: Tensor) -> None:
        dist.broadcast(wanted.copy_(given), get_tp_group().ranks[0], get_tp_group().cpu_group)

    return native.call_on_host(broadcast, tokens, tokens.shape)


def largest_among_replicas(sizes: list[int]) -> list[int]:
    """Replicas pool their tokens in every sparse layer, so all must run passes of the same sizes."""
    everyones: list[Any] = [None] * get_dp_group().world_size
    dist.all_gather_object(everyones, sizes, group=get_dp_group().cpu_group)
    return [max(column) for column in itertools.zip_longest(*everyones, fillvalue=1)]
