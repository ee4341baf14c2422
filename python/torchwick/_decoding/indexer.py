"""The state of sparse attention's indexer, which scores a text's keys a group at a time, and its choice among them.

Groups count from a text's first token, after any padding. Each has one pooled key. The *tail* holds the tokens of the
group that is not yet complete.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torchwick._decoding.kv_cache import KVCache, KVShape
from torchwick._decoding.paging import Paged
from torchwick._decoding.recurrent import RecurrentShape
from torchwick._decoding.step import Recurrence, Step
from torchwick._extension import native

# Every capacity and block size is a multiple of this.
LARGEST_GROUP = 16


@dataclass(frozen=True)
class IndexShape(KVShape):
    """A cache without values. Each of a group's slots holds a share of its key, so it grows and pages as others do."""

    group: int = 1

    @staticmethod
    def of(depth: int, group: int, dtype: torch.dtype) -> "IndexShape":
        if LARGEST_GROUP % group or depth % (2 * group):
            raise native.NotRecordableError(f"its indexer pools {group} keys of size {depth}")
        return IndexShape(1, depth // group, 0, dtype, None, group=group)

    @property
    def depth(self) -> int:
        return self.key_depth * self.group

    @property
    def costs_its_reach(self) -> bool:
        return True

    def quantized(self) -> "IndexShape":
        """Rounding would change which keys are chosen."""
        return self


@dataclass(frozen=True)
class TailShape(RecurrentShape):
    # Of the inputs.
    dtype: torch.dtype


class Choice(NamedTuple):
    """The keys that each query attends to: the first `counts` members of its groups."""

    # (rows, width, groups): each group's first slot among its row's pages.
    firsts: Tensor
    group: int
    # (rows, width)
    counts: Tensor

    def to(self, device: torch.device) -> "Choice":
        return Choice(self.firsts.to(device), self.group, self.counts.to(device))

    def members(self) -> Tensor:
        """(rows, width, keys): their slots. Those past a query's count repeat its first."""
        slots = (self.firsts[..., None] + _numbers(self.group, self.firsts)).flatten(2)
        return slots.where(_numbers(slots.shape[2], slots) < self.counts[..., None], slots[..., :1])


def _numbers(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)


def _ahead_of(step: Step) -> tuple[Tensor, Tensor]:
    """Columns of each row's counts: of its text's tokens before this step, and of the step's leading padding."""
    distance = step.slots.own[:, :1] - step.slots.starts[:, :1]
    return distance.clamp(min=0), (-distance).clamp(min=0)


def _rows_of(values: Tensor, numbers: Tensor) -> Tensor:
    numbers = numbers.clamp(max=values.shape[1] - 1).long()
    return values.gather(1, numbers[..., None].expand(len(values), -1, values.shape[2]))


def without_padding(step: Step, inputs: Tensor) -> Tensor:
    """Moves each row of (rows, width, depth) to the left, so that it starts with a token."""
    return _rows_of(inputs, _numbers(inputs.shape[1], inputs) + _ahead_of(step)[1])


def in_groups(step: Step, inputs: Tensor, tail: Tensor | None, group: int) -> tuple[Tensor, Tensor]:
    """The groups that this step could complete, as (rows, groups, members, depth), and the new tail."""
    (rows, width, depth), (earlier, padding) = inputs.shape, _ahead_of(step)
    waiting = earlier % group
    joined = torch.cat([inputs.new_zeros(rows, group, depth) if tail is None else tail.to(inputs.dtype), inputs], dim=1)

    def members(numbers: Tensor) -> Tensor:
        return _rows_of(joined, numbers.where(numbers < waiting, numbers - waiting + padding + group))

    def tail_after(counts: Tensor) -> Tensor:
        total = waiting + counts
        numbers = total // group * group + _numbers(group, inputs)
        return members(numbers).where((numbers < total)[..., None], 0)

    new_tail = tail_after(step.is_real.sum(1, keepdim=True, dtype=torch.int32))
    step.recurrences.append(Recurrence(new_tail, tail_after))
    return members(_numbers(-(-width // group) * group, inputs)).unflatten(1, (-1, group)), new_tail


def extend(cache: KVCache, step: Step, keys: Tensor) -> Tensor:
    """Stores the pooled `keys` of a step's groups. Returns all within its reach, as (rows, groups, depth).

    An incomplete group is never chosen, and is written again by the step that completes it.
    """
    assert isinstance(cache.shape, IndexShape)
    group, depth, pages = cache.shape.group, cache.shape.depth, step.slots.pages(cache.layout)
    earlier, new = _ahead_of(step)[0], _numbers(keys.shape[1], keys)
    if pages is None:
        held = cache.tensors[0][: len(keys)].view(len(keys), -1, depth)
        return held.scatter_(1, (earlier // group + new).long()[..., None].expand_as(keys), keys)
    if isinstance(cache.layout, Paged):
        # Only a token's own slot is sure to have a block, so each group goes by its last.
        last = ((new + 1) * group - 1 - earlier % group).clamp(max=step.tokens.shape[1] - 1)
        places = pages.new_places[:, 0].gather(1, last.long())
    else:
        places = pages.places((earlier // group + new) * group)[:, 0]
    held = cache.tensors[0].view(-1, depth)
    native.write_slots(held, places // group, keys)
    return native.read_slots(held, pages.places(step.slots.within_reach(group))[:, 0] // group)


def choose(step: Step, scores: Tensor, budget: int, group: int, takes_tail: bool) -> Choice | None:
    """The best complete groups, by `scores` of (rows, width, groups). None where those must be all visible keys."""
    kept, candidates = min(budget // group, scores.shape[2]), _numbers(scores.shape[2], scores)
    if kept == scores.shape[2] and (takes_tail or group == 1):
        return None
    first, end = (each[:, 0, :, None] for each in step.slots.visible(None))
    counts, bases = (end - first).clamp(min=0), step.slots.bases
    complete, origin = counts // group, bases[..., None] // group if isinstance(bases, Tensor) else 0
    is_candidate = (candidates >= origin) & (candidates < origin + complete)
    best = scores.where(is_candidate, -torch.inf).topk(kept, sorted=False).indices.int() - origin
    # With too few candidates, others lie among them.
    best = best.where(complete > kept, _numbers(kept, best))
    # The tail follows the last complete group, and fills the places that are left over.
    if takes_tail and group > 1:
        best = torch.cat([best, complete], dim=2)
    taken = complete.clamp(max=kept)
    numbers = best.where(_numbers(best.shape[2], best) < taken, complete).clamp(min=0)
    firsts = (first + numbers * group).minimum(end - 1).clamp(min=0)
    return Choice(firsts, group, (taken * group + (counts % group if takes_tail else 0))[..., 0])
