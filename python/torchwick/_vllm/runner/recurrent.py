"""The states that are not keys. Each request has a row of them, and so has each snapshot.

A forward pass changes neighbouring rows in place, just as one of `generate()` does. So a request's state is moved when
it starts or stops decoding, and not gathered in every step.
"""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchwick._decoding.paging import ConvolutionOfRows
from torchwick._decoding.plans import Plans
from torchwick._decoding.sizes import batch_class
from torchwick._decoding.state import Batch, ConvolutionShape, RecurrentShape

_FEWEST_SNAPSHOTS = 4
_NOBODY = -1


def row_bytes(shape: ConvolutionShape | RecurrentShape) -> int:
    return 4 * (shape.channels * shape.steps if isinstance(shape, ConvolutionShape) else math.prod(shape.sizes))


def snapshots_for(seats: int) -> int:
    return max(seats, _FEWEST_SNAPSHOTS)


def _seated_rows(seats: int) -> int:
    """The rows that pad a pass hold no request's state, and one more lets two requests change places."""
    return seats + 1 + max(batch_class(count) - count for count in range(1, seats + 1))


def rows_for(seats: int) -> int:
    return _seated_rows(seats) + 2 + snapshots_for(seats)


class States:
    """After the requests' rows come one in which a prompt is read alone, one of zeros, and the snapshots."""

    def __init__(self, shapes: Mapping[Any, ConvolutionShape | RecurrentShape], seats: int, plans: Plans) -> None:
        self._plans = plans
        batch = Batch(rows_for(seats), torch.device("webgpu"), widest_step=0, may_forget=False)
        self._parts: dict[Any, Any] = {
            name: ConvolutionOfRows(shape, batch) if isinstance(shape, ConvolutionShape) else shape.make(batch)
            for name, shape in shapes.items()
        }
        self._reading = _seated_rows(seats)
        self._zeros, self._first_snapshot = self._reading + 1, self._reading + 2
        # By seat, and by row. New requests share the row of zeros.
        self._rows = np.full(seats, self._zeros)
        self._seats = np.full(self._reading + 1, _NOBODY)

    def parts(self, rows: int, is_packed: bool) -> dict[Any, Any]:
        first = self._reading if is_packed else 0
        parts = {name: copy.copy(part) for name, part in self._parts.items()}
        for part in parts.values():
            part.tensors = [tensor[first : first + rows] for tensor in part.tensors]
        return parts

    def _copy_row(self, rows: Tensor) -> None:
        for part in self._parts.values():
            (tensor,) = part.tensors
            stored = tensor if tensor.is_contiguous() else tensor.mT
            stored.index_copy_(0, rows[1:], stored.index_select(0, rows[:1]))

    def _copy(self, source: int, target: int) -> None:
        self._plans.limit_repeats(0)
        self._plans.run(self._copy_row, np.array([source, target], np.int64))

    def _move(self, seat: int, row: int) -> None:
        self._copy(self._rows[seat], row)
        self.leave(seat)
        self._rows[seat], self._seats[row] = row, seat

    def _park(self, seat: int) -> None:
        self._move(seat, np.flatnonzero(self._seats[: self._reading] == _NOBODY)[-1])

    def leave(self, seat: int) -> None:
        self._seats[self._seats == seat] = _NOBODY
        self._rows[seat] = self._zeros

    def restore(self, seat: int, snapshot: int) -> None:
        """At once, since another request may be saved there in this very step."""
        self._rows[seat] = self._first_snapshot + snapshot
        self._park(seat)

    def save(self, snapshot: int) -> None:
        self._copy(self._reading, self._first_snapshot + snapshot)

    def take_for_reading(self, seat: int) -> None:
        if (present := self._seats[self._reading]) != seat:
            if present != _NOBODY:
                self._park(present)
            self._move(seat, self._reading)

    def line_up(self, seats: np.ndarray) -> np.ndarray:
        """Gives these the first rows, and frees the rows that pad them. Returns the order in which they then lie."""
        count = len(seats)
        used = self._seats[: batch_class(count)]
        while len(late := seats[self._rows[seats] >= count]) or (used[count:] != _NOBODY).any():
            if len(free := np.flatnonzero(used[:count] == _NOBODY)):
                self._move(late[0], free[0])
            else:
                self._park(np.setdiff1d(used, [_NOBODY, *seats])[0])
        order: np.ndarray = self._rows[seats].argsort()
        return order

    def warm_up(self) -> None:
        self._copy(self._zeros, self._reading)
