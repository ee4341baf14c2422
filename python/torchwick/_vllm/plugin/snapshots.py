"""The cache manager for recurrent state, in the scheduler's process.

Such a state cannot be cut back, so a request may skip a cached prefix only as far as the latest *snapshot* in it: a
copy of the state at the end of a block. vLLM's own manager would take those from the KV cache's blocks, and make each
block as large as a state. Ours has rows of its own, and lists them in the request's block table as vLLM's does.
"""

import sys
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

_FEWEST_SNAPSHOTS = 4
# A chat template ends a prompt with a few tokens that the next turn may not repeat, such as the start of a thought.
_UNSURE_TOKENS = 8
# By the id of their pool of blocks, which is all that vLLM's lookup is given.
_managers: "weakref.WeakValueDictionary[int, SnapshotManager]" = weakref.WeakValueDictionary()


def snapshots_for(sequences: int) -> int:
    return max(sequences, _FEWEST_SNAPSHOTS)


class SnapshotManager(SingleTypeKVCacheManager):
    """Snapshots are saved near the end of each prompt, and where a prompt parts from those before it.

    Block n + 1 is snapshot n. A worker restores those that lie before a request's first token, and saves the others.
    """

    @dataclass(frozen=True, slots=True)
    class Params(SingleTypeKVCacheManager.Params):
        # How many requests have a row of state.
        sequences: int

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._sequences: int = self.manager_config.params.sequences
        self._free = [KVCacheBlock(1 + number) for number in range(snapshots_for(self._sequences))]
        # By the hash of the prefix, with those that were used longest ago first.
        self._saved: OrderedDict[Any, Any] = OrderedDict()
        # The requests that will save these in the step that is being scheduled.
        self._unwritten: dict[Any, str] = {}
        self._new_blocks: list[Any] = []
        _managers[id(self.block_pool)] = self

    @classmethod
    def max_allocated_blocks_per_request(cls, *_: Any, **__: Any) -> int:
        return 0

    @classmethod
    def find_longest_cache_hit(
        cls, block_hashes: Any, max_length: int, block_pool: Any, block_size: int, **_: Any
    ) -> tuple[tuple[list[Any]], int]:
        own = _managers[id(block_pool)]
        for count in range(min(max_length // block_size, len(block_hashes)), 0, -1):
            if (key := block_hashes[count - 1]) in own._saved and key not in own._unwritten:
                own._saved.move_to_end(key)
                return ([block_pool.null_block] * (count - 1) + [own._saved[key]],), count * block_size
        return ([],), 0

    def get_num_blocks_to_allocate(self, request_id: str, *_: Any, **__: Any) -> int:
        """A request waits, as it would for blocks, while all rows are taken."""
        return 0 if request_id in self.req_to_blocks or len(self.req_to_blocks) < self._sequences else sys.maxsize

    def add_local_computed_blocks(self, request_id: str, new_computed_blocks: Any, *_: Any, **__: Any) -> None:
        self.req_to_blocks[request_id] = list(new_computed_blocks)
        self.num_cached_block[request_id] = len(new_computed_blocks)

    def allocate_new_blocks(self, request_id: str, *_: Any, **__: Any) -> list[Any]:
        """vLLM calls `cache_blocks` next, which has the request, and fills this list."""
        self.req_to_blocks.setdefault(request_id, [])
        self._new_blocks = []
        return self._new_blocks

    def cache_blocks(self, request: Any, num_tokens: int, *_: Any, **__: Any) -> None:
        name = request.request_id
        done, self.num_cached_block[name] = self.num_cached_block.get(name, 0), num_tokens // self.block_size
        self.num_cached_block[name] = max(done, self.num_cached_block[name])
        ends = request.num_prompt_tokens - _UNSURE_TOKENS, request.shared_prefix_boundary
        for count in sorted({end // self.block_size for end in ends}):
            if done < count <= min(self.num_cached_block[name], len(request.block_hashes)):
                self._save(name, count, request.block_hashes[count - 1])

    def _save(self, name: str, count: int, key: Any) -> None:
        if key in self._saved:
            return
        # A worker restores before it saves, and saves in the scheduler's order, so any snapshot may give way.
        self._saved[key] = self._free.pop() if self._free else self._saved.popitem(last=False)[1]
        self._unwritten[key] = name
        added = [self.block_pool.null_block] * (count - 1 - len(self.req_to_blocks[name])) + [self._saved[key]]
        self.req_to_blocks[name] += added
        self._new_blocks += added

    def _forget(self, keys: list[Any]) -> None:
        self._free += [self._saved.pop(key) for key in keys if key in self._saved]

    def pop_blocks_for_free(self, request_id: str) -> list[Any]:
        """A request may be preempted in the very step that was to save its state."""
        self._forget([key for key, name in self._unwritten.items() if name == request_id])
        super().pop_blocks_for_free(request_id)
        return []

    def new_step_starts(self) -> None:
        super().new_step_starts()
        self._unwritten.clear()

    def reset_prefix_cache(self) -> None:
        self._forget(list(self._saved))
