"""Runs a model's forward passes over its states, in step with the other ranks."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group, get_pp_group

from torchwick._decoding.paging import PagedStep
from torchwick._decoding.plans import Plans
from torchwick._extension import native
from torchwick._vllm.models.served import Given, Served
from torchwick._vllm.runner.cache import Cache
from torchwick._vllm.runner.images import Images
from torchwick._vllm.runner.latest import Latest
from torchwick._vllm.runner.passes import Columns, Pass, Passes, Stops
from torchwick._vllm.runner.requests import Requests, Spans


class Forward:
    """Leaves each token's last hidden state in a row of `hidden`, and what a draft model reads in one of `features`."""

    def __init__(
        self,
        config: Any,
        plans: Plans,
        requests: Requests,
        latest: Latest,
        model: Served,
        cache: Cache,
        images: Images | None = None,
    ) -> None:
        self._plans, self._requests, self._latest, self._model, self._cache = plans, requests, latest, model, cache
        self._passes = Passes(config, requests, cache.states is not None, is_encoder=not model.shapes)
        self._images = images
        self._stages, self._replicas = get_pp_group(), get_dp_group()
        rows = self._passes.spare_row + 1
        self.hidden = torch.zeros(rows, model.width, dtype=config.model_config.dtype, device="webgpu")
        self._features: Tensor | None = None
        self._is_draft = False
        self._count_accepted: Callable[[], np.ndarray]

    def draft_for(self, target: "Forward") -> None:
        self._features = target._features = torch.zeros_like(self.hidden)
        self._is_draft = True

    def _pass(
        self, stacked: Tensor, table: Tensor, *relayed: Tensor, has_prompts: bool, blocks: int, **picture: Any
    ) -> None:
        """`relayed` comes from the stage before, and goes on to the next."""
        columns = Columns(*stacked)
        is_real, rows = columns.seats != self._requests.spare_seat, columns.rows.flatten().long()
        count, width = is_real.shape
        is_packed = has_prompts and count == 1
        step = PagedStep(
            table if is_packed else self._requests.device_blocks[columns.seats[:, 0], :blocks],
            self._latest.resolve(columns.tokens),
            *columns[1:6],
            is_wanted=is_real,
            last=is_real.sum(1) - 1 if has_prompts else None,
            is_tentative=not has_prompts and width > 1,
        )
        features = self._features[rows] if self._is_draft and self._features is not None else None
        named = dict(zip(self._model.relayed, relayed, strict=True))
        given = Given(named, features, columns.adapters, columns.types, picture)
        outputs = self._model.forward(step, self._cache.parts(count, is_packed), given)
        if not self._stages.is_last_rank:
            for name, copy in {name: outputs[name].clone() for name in named}.items():
                named[name].copy_(copy)
            return
        self.hidden.index_copy_(0, rows, outputs["hidden"])
        if self._features is not None:
            self._features.index_copy_(0, rows, outputs.get("features", outputs["hidden"]))
        if step.commits:
            step.commit(native.call_on_host(self._fill_counts, rows, [count, 1]))

    def _fill_counts(self, _: Tensor, counts: Tensor) -> None:
        """A check pauses here, with the inputs of its recurrences at hand, until its drafts have been judged."""
        accepted = self._count_accepted()
        counts.copy_(torch.from_numpy(np.pad(accepted, (0, len(counts) - len(accepted))))[:, None])

    def _room_to_relay(self, current: Pass) -> list[Tensor]:
        size = current.rows * current.width
        return [row.new_empty(size, *row.shape[1:], device="webgpu") for row in self._model.relayed.values()]

    def _agreed(self, passes: list[Pass]) -> list[Pass]:
        """Replicas pool their tokens in every sparse layer, so all must run passes of the same sizes."""
        everyones: list[Any] = [None] * self._replicas.world_size
        dist.all_gather_object(everyones, [each.rows * each.width for each in passes], group=self._replicas.cpu_group)
        sizes = [max(column) for column in itertools.zip_longest(*everyones, fillvalue=1)]
        passes = passes + [self._passes.idle() for _ in sizes[len(passes) :]]
        for each, size in zip(passes, sizes, strict=True):
            each.pad_to(size)
        return passes

    def _submit(self, current: Pass, tokens: np.ndarray, relayed: list[Tensor]) -> None:
        (columns, table), spans = self._passes.inputs(current, tokens), current.spans
        settings: dict[str, Any] = {"has_prompts": current.has_prompts, "blocks": current.blocks}
        if self._images is not None and (spans.starts < self._requests.pictures_end[spans.seats]).any():
            seat, start, count = (int(each[0]) for each in (spans.seats, spans.starts, spans.counts))
            Columns(*columns).offsets[:, :count] = self._images.shift_at(seat, start)
            # A model merges a picture with ops whose sizes depend on the tokens, which no plan can hold.
            if picture := self._images.inputs(seat, start, count, current.width):
                stacked, pages = (torch.from_numpy(each).to("webgpu") for each in (columns, table))
                self._pass(stacked, pages, **settings, **picture)
                return
        if len(spans) and not current.has_prompts:
            self._plans.on_repeat(functools.partial(self._passes.move_on, Columns(*columns[:, : len(spans), 0])))
            self._plans.limit_repeats(self._passes.steps_left(current))
        self._plans.run(self._pass, columns, table, *relayed, is_chunk=current.has_prompts, **settings)

    def _run(self, passes: list[Pass], tokens: np.ndarray) -> None:
        states = self._cache.states
        for current in passes:
            if self._stages.is_first_rank:
                relayed = self._room_to_relay(current)
            else:
                received = self._stages.recv_tensor_dict()
                relayed = [received[name].to("webgpu") for name in self._model.relayed]
            if states is not None and current.is_packed:
                states.take_for_reading(current.spans.seats[0])
            elif states is not None and len(current.spans):
                current.spans = current.spans[states.line_up(current.spans.seats)]
            self._submit(current, tokens, relayed)
            if states is not None and current.snapshot is not None:
                states.save(current.snapshot)
            if not self._stages.is_last_rank:
                self._stages.send_tensor_dict(dict(zip(self._model.relayed, map(Tensor.cpu, relayed), strict=True)))

    def run(
        self,
        spans: Spans,
        tokens: np.ndarray,
        is_reading: np.ndarray,
        stops: Stops,
        verify: Callable[[], np.ndarray] | None = None,
    ) -> None:
        """`verify` is called once all hidden states are queued. It returns how many tokens each seat has gained."""
        passes = self._passes.plan(spans, is_reading, stops)
        if self._replicas.world_size > 1 and not self._is_draft:
            passes = self._agreed(passes)
        if verify is None or self._cache.states is None or passes[0].has_prompts or passes[0].width == 1:
            self._run(passes, tokens)
            if verify is not None:
                verify()
            return

        def count_accepted() -> np.ndarray:
            self._run(passes[1:], tokens)
            # A request's latest token is read whatever becomes of its drafts.
            counts: np.ndarray = verify()[passes[0].spans.seats].clip(min=1)
            return counts

        self._count_accepted = count_accepted
        self._run(passes[:1], tokens)

    def keep_in_step(self) -> None:
        """For a replica without requests, whose experts the others need."""
        self._run(self._agreed([]), np.zeros(0, np.int32))

    def warm_up(self) -> None:
        for shape in self._passes.usual_shapes():
            self._submit(shape, np.zeros(0, np.int32), self._room_to_relay(shape))
        if self._cache.states is not None:
            self._cache.states.warm_up()
