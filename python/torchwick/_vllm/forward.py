"""Runs the passes of a model, and of its draft model, in step with the other ranks."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group, get_pp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.sequence import IntermediateTensors

from torchwick._decoding.paging import Layout
from torchwick._decoding.plans import Plans
from torchwick._vllm.passes import Pass, Passes, Span


class Forward:
    """Leaves each token's last hidden state in a row of `hidden`, and what a draft model reads in one of `features`."""

    def __init__(self, config: Any, plans: Plans, model: Any, draft: Any) -> None:
        self._config, self._plans, self._model, self._draft = config, plans, model, draft
        self._passes = Passes(config)
        self._stages, self._replicas = get_pp_group(), get_dp_group()
        dtype, rows = config.model_config.dtype, self._passes.spare_row + 1

        def states(width: int) -> Tensor:
            return torch.zeros(rows, width, dtype=dtype, device="webgpu")

        self.hidden = states(config.model_config.get_hidden_size())
        if draft is not None:
            self.draft_hidden, self._features = states(draft.config.hidden_size), states(draft.config.hidden_size)
        self._relayed = model.make_empty_intermediate_tensors(1, dtype, "cpu") if self._stages.world_size > 1 else {}

    @contextlib.contextmanager
    def _context(self, table: Tensor, columns: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        tokens, positions, blocks, bases, rows = columns
        layout = Layout(table, bases, positions, blocks)
        with override_forward_context(create_forward_context(layout, self._config, slot_mapping={})):
            yield tokens.long(), positions.long(), rows.long()

    def _target_pass(self, table: Tensor, columns: Tensor, *relayed: Tensor) -> None:
        """`relayed` comes from the stage before, and goes on to the next."""
        named = dict(zip((name for name, _ in self._relayed.items()), relayed, strict=True))
        with self._context(table, columns) as (tokens, positions, rows):
            earlier = None if self._stages.is_first_rank else IntermediateTensors(dict(named))
            output = self._model(input_ids=tokens, positions=positions, intermediate_tensors=earlier)
        if not self._stages.is_last_rank:
            for name, copy in {name: output[name].clone() for name in named}.items():
                named[name].copy_(copy)
            return
        if self._draft is not None:
            output, auxiliary = output
            self._features.index_copy_(0, rows, self._draft.combine_hidden_states(torch.cat(auxiliary, dim=-1)))
        self.hidden.index_copy_(0, rows, output)

    def _draft_pass(self, table: Tensor, columns: Tensor) -> None:
        with self._context(table, columns) as (tokens, positions, rows):
            hidden, features = self._draft(tokens, positions, self._features[rows])
        self.draft_hidden.index_copy_(0, rows, hidden)
        self._features.index_copy_(0, rows, features)

    def _room_to_relay(self, size: int) -> dict[str, Tensor]:
        return {name: row.new_empty(size, *row.shape[1:], device="webgpu") for name, row in self._relayed.items()}

    def _agreed(self, passes: list[Pass]) -> list[Pass]:
        """Replicas pool their tokens in every sparse layer, so all must run passes of the same sizes."""
        everyones: list[Any] = [None] * self._replicas.world_size
        dist.all_gather_object(everyones, [each.size for each in passes], group=self._replicas.cpu_group)
        sizes = [max(column) for column in itertools.zip_longest(*everyones, fillvalue=1)]
        passes = passes + [self._passes.idle() for _ in sizes[len(passes) :]]
        for each, size in zip(passes, sizes, strict=True):
            each.size = size
        return passes

    def run(self, spans: list[Span]) -> None:
        passes = self._passes.plan(spans)
        for current in self._agreed(passes) if self._replicas.world_size > 1 else passes:
            if self._stages.is_first_rank:
                relayed = self._room_to_relay(current.size)
            else:
                relayed = {name: tensor.to("webgpu") for name, tensor in self._stages.recv_tensor_dict().items()}
            self._plans.run(self._target_pass, *self._passes.inputs(current), *relayed.values())
            if not self._stages.is_last_rank:
                self._stages.send_tensor_dict({name: tensor.cpu() for name, tensor in relayed.items()})

    def run_draft(self, spans: list[Span]) -> None:
        for current in self._passes.plan(spans):
            self._plans.run(self._draft_pass, *self._passes.inputs(current))

    def warm_up(self) -> None:
        for shape in self._passes.every_shape(self._replicas.world_size > 1):
            self._plans.run(self._target_pass, *self._passes.inputs(shape), *self._room_to_relay(shape.size).values())
            if self._draft is not None:
                self._plans.run(self._draft_pass, *self._passes.inputs(shape))
