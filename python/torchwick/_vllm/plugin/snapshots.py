"""Prefix caching for recurrent states, in the scheduler's process.

vLLM knows only of the blocks of keys. A recurrent state cannot be cut back, so a request may skip a prefix only as far
as the latest *snapshot* in it: a copy of the state at the end of a block.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError

from torchwick._vllm.runner.recurrent import snapshots_for

# A chat template ends a prompt with a few tokens that the next turn may not repeat, such as the start of a thought.
_UNSURE_TOKENS = 8


@dataclass
class Orders:
    """By request. They travel with the scheduler's step, and snapshots are restored before any is saved."""

    restored: dict[str, int] = field(default_factory=dict)
    # By the count of tokens that the state has then read.
    saved: dict[str, dict[int, int]] = field(default_factory=dict)


class Snapshots:
    """They are saved near the end of each prompt, and where a prompt parts from those before it."""

    def __init__(self, scheduler: Any, count: int) -> None:
        self._scheduler, self._count, self._block_size = scheduler, count, scheduler.block_size
        # By the hash of the prefix, with those that were used longest ago first.
        self._numbers: OrderedDict[Any, int] = OrderedDict()
        self._shared_lengths: dict[str, int] = {}
        self._due: dict[str, list[int]] = {}
        manager = scheduler.kv_cache_manager
        self._usual_schedule, self._usual_prefix = scheduler.schedule, manager.get_computed_blocks
        scheduler.schedule, manager.get_computed_blocks = self._schedule, self._prefix

    def _hash(self, request: Any, length: int) -> Any:
        return request.block_hashes[length // self._block_size - 1]

    def _prefix(self, request: Any, *limits: Any) -> tuple[Any, int, int]:
        blocks, shared, _ = self._usual_prefix(request, *limits)
        self._shared_lengths[request.request_id] = shared
        lengths = range(shared, 0, -self._block_size)
        length = next((each for each in lengths if self._hash(request, each) in self._numbers), 0)
        return self._scheduler.kv_cache_manager.truncate_computed_blocks(blocks, length), length, 0

    def _use(self, key: Any) -> int:
        if key not in self._numbers:
            is_full = len(self._numbers) == self._count
            self._numbers[key] = self._numbers.popitem(last=False)[1] if is_full else len(self._numbers)
        self._numbers.move_to_end(key)
        return self._numbers[key]

    def _admit(self, request: Any, skipped: int, orders: Orders) -> None:
        if skipped and request.request_id not in self._shared_lengths:
            # It goes on from input that it was given earlier, and its state may have read past the end of that.
            message = "streaming input to a model with recurrent state is not supported on WebGPU"
            self._scheduler.grammar_compile_error_reqs[request.request_id] = RequestError("validation_error", message)
            return
        if skipped:
            orders.restored[request.request_id] = self._use(self._hash(request, skipped))
        if not self._scheduler.cache_config.enable_prefix_caching:
            return
        tail = (request.num_prompt_tokens - _UNSURE_TOKENS) // self._block_size * self._block_size
        lengths = {tail, self._shared_lengths.get(request.request_id, 0)}
        self._due[request.request_id] = sorted(each for each in lengths if each > skipped)

    def _schedule(self, *arguments: Any) -> Any:
        step, requests = self._usual_schedule(*arguments), self._scheduler.requests
        step.snapshots = orders = Orders()
        for new in step.scheduled_new_reqs:
            self._admit(requests[new.req_id], new.num_computed_tokens, orders)
        self._shared_lengths.clear()
        self._due = {name: lengths for name, lengths in self._due.items() if lengths and name in requests}
        # In the order in which they are read, since a later one may take an earlier one's place.
        for name in filter(self._due.__contains__, step.num_scheduled_tokens if self._due else ()):
            while self._due[name] and self._due[name][0] <= requests[name].num_computed_tokens:
                length = self._due[name].pop(0)
                orders.saved.setdefault(name, {})[length] = self._use(self._hash(requests[name], length))
        return step


def attach(engine: Any) -> None:
    """Gives the scheduler of a model with recurrent states its snapshots, and the limit that those states set."""
    if counts := list(filter(None, engine.collective_rpc("recurrent_seats"))):
        scheduler, seats = engine.scheduler, min(counts)
        Snapshots(scheduler, snapshots_for(seats))
        if seats < scheduler.max_num_running_reqs:
            init_logger("vllm.torchwick").info("The recurrent states have room for %d requests at once", seats)
            scheduler.max_num_running_reqs = seats
            scheduler.max_num_active_reqs = min(scheduler.max_num_active_reqs, seats)
