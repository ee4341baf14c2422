"""Keeps a session's sequences in step with the scheduler's requests, and turns its steps into batches."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchwick._extension import core
from torchwick._vllm.models.lora import Adapters
from torchwick._vllm.plugin import failures
from torchwick._vllm.runner.images import Images
from torchwick._vllm.runner.sampling import bans, sampling_for

# For each entry: its sequence, its count of tokens, and its count of drafts unless none has any.
Batch = tuple[list[int], list[int], list[int]]


@dataclass(eq=False)
class Running:
    # As the scheduler first described it.
    details: Any
    sequence: int
    # The length of its table of snapshots.
    state_blocks: int = 0
    # What the runner keeps for it between steps.
    kept: Any = None


class Requests:
    def __init__(
        self,
        config: Any,
        own: Any,
        session: core.Session,
        suppressed: list[int],
        images: Images | None,
        adapters: Adapters | None,
    ) -> None:
        """`own` is the session's config."""
        self._config, self._session, self._images, self._adapters = own, session, images, adapters
        self._suppressed = bans(suppressed)
        self._seeds = random.Random(f"{config.model_config.seed} {config.parallel_config.data_parallel_index}")
        self.running: dict[str, Running] = {}
        # Those of the latest batch that must fail, whatever it gives them.
        self.failures: dict[str, Any] = {}

    def update(self, step: Any) -> None:
        """A preempted request comes back as a new one."""
        self.failures = {}
        for name in step.finished_req_ids | (step.preempted_req_ids or set()):
            self._leave(name)
        for new in step.scheduled_new_reqs:
            self._join(new)
        cached = step.scheduled_cached_reqs
        for number in itertools.compress(itertools.count(), cached.new_block_ids):
            self._add_blocks(self.running[cached.req_ids[number]], cached.new_block_ids[number], restores_at=0)
        # In a pipeline, only the last stage has seen the tokens that it chose.
        for name, start, tokens in zip(cached.req_ids, cached.num_computed_tokens, cached.new_token_ids, strict=False):
            self._session.put_tokens(self.running[name].sequence, start, tokens)
        if self._images is not None:
            self.failures |= dict.fromkeys(self._images.encode(step, self.running), failures.PICTURE_TOO_LARGE)

    def batch_for(self, step: Any) -> tuple[list[Running], Batch]:
        """The step's requests in order, and what the session is to do for them."""
        batch = list(map(self.running.__getitem__, step.num_scheduled_tokens))
        counts = list(step.num_scheduled_tokens.values())
        drafts = []
        if scheduled := step.scheduled_spec_decode_tokens:
            drafts = [len(scheduled.get(name, ())) for name in step.num_scheduled_tokens]
            counts = [count - some for count, some in zip(counts, drafts, strict=True)]
        if self._adapters is not None:
            numbers = [each.details.lora_request.lora_int_id if each.details.lora_request else 0 for each in batch]
            for each, place in zip(batch, self._adapters.places_of(numbers), strict=True):
                self._session.use_adapter(each.sequence, place)
        return batch, ([each.sequence for each in batch], counts, drafts)

    def _leave(self, name: str) -> None:
        if (left := self.running.pop(name, None)) is not None:
            self._session.remove(left.sequence)
            if self._images is not None:
                self._images.leave(left.sequence)

    def _join(self, new: Any) -> None:
        if new.req_id in self.running and self._config.is_recurrent:
            self.failures[new.req_id] = failures.STREAMED_INTO_STATE
        self._leave(new.req_id)
        request = core.Request(
            text=new.prefill_token_ids, prompt_length=new.prompt_len, computed=new.num_computed_tokens
        )
        if (params := new.sampling_params) is not None:
            seed = self._seeds.getrandbits(63)
            request.sampling = sampling_for(params, new.prompt_len, self._config.vocabulary, seed, self._suppressed)
            request.max_length = min(new.prompt_len + params.max_tokens, self._config.context)
        else:
            second = (new.pooling_params.extra_kwargs or {}).get("compressed_token_type_ids", 0)
            request.second_text = (second, second) if isinstance(second, int) else second
        pictures = self._images.place(new, request) if self._images is not None and new.mm_features else None
        running = self.running[new.req_id] = Running(new, self._session.add(request))
        if self._images is not None and pictures is not None:
            self._images.join(running.sequence, pictures)
        self._add_blocks(running, new.block_ids, restores_at=new.num_computed_tokens)

    def _add_blocks(self, running: Running, by_group: Sequence[list[int]], restores_at: int) -> None:
        """The group after the tables of keys lists snapshots."""
        for table, blocks in enumerate(by_group[: self._config.tables]):
            self._session.add_blocks(running.sequence, table, blocks)
        for block in by_group[self._config.tables] if self._config.is_recurrent else ():
            running.state_blocks += 1
            slots = running.state_blocks * self._config.block_size
            if block and slots == restores_at:
                self._session.restore_snapshot(running.sequence, block - 1)
            elif block and slots > restores_at:
                self._session.save_snapshot(running.sequence, slots, block - 1)
