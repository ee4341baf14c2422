"""A variant's plans as data, with every binding settled to a range of a real buffer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from torchwick._extension import native

FAULTS = "@faults"
_FAULT_BYTES = 32
# The coarsest offset alignment that the specification lets a device demand.
_ALIGNMENT = 256


class _Window(NamedTuple):
    memory: str
    start: int
    end: int


class Program:
    """`sizes` are those of the plans' arguments, by name."""

    def __init__(self, sizes: dict[str, int], binding_bytes: int, buffer_bytes: int, uses_subgroups: bool) -> None:
        self._sizes = defaultdict(int, sizes | {FAULTS: _FAULT_BYTES})
        self._binding_bytes, self._buffer_bytes = binding_bytes, buffer_bytes
        self._directives = "enable subgroups;\n" if uses_subgroups else ""
        self._shaders: dict[str, tuple[int, dict[str, Any]]] = {}
        self._plans: dict[str, list[tuple[dict[str, Any], list[_Window]]]] = {}
        self._written: set[str] = set()

    def add(self, name: str, plan: Any, arguments: list[str]) -> None:
        # Plans run in turn, so they share their scratch buffers: the largest with the largest.
        scratch = plan.scratch_bytes
        ranks = sorted(range(len(scratch)), key=lambda number: -scratch[number])
        memories = arguments + [f"@scratch.{ranks.index(number)}" for number in range(len(scratch))]
        sizes = [self._sizes[each] for each in arguments] + scratch
        for memory, size in zip(memories, sizes, strict=True):
            self._sizes[memory] = max(self._sizes[memory], size)

        def window(binding: Any) -> _Window:
            if binding.buffer == native.FAULT_BUFFER:
                return _Window(FAULTS, 0, _FAULT_BYTES)
            size = binding.bytes or min(_padded(sizes[binding.buffer]), self._binding_bytes)
            return _Window(memories[binding.buffer], binding.offset, binding.offset + size)

        self._plans[name] = []
        for dispatch in plan.dispatches:
            windows = [window(binding) for binding in dispatch.bindings]
            self._written |= {each.memory for each, writes in zip(windows, dispatch.writable, strict=True) if writes}
            self._plans[name].append((self._described(dispatch), windows))

    def _described(self, dispatch: Any) -> dict[str, Any]:
        source = self._directives + dispatch.source
        shader = {"name": dispatch.name, "writable": dispatch.writable, "source": source}
        return {
            "shader": self._shaders.setdefault(source, (len(self._shaders), shader))[0],
            "parameters": dispatch.parameters,
            "workgroups": dispatch.workgroups,
            "work": dispatch.work,
            "mayDoLess": dispatch.may_do_far_less,
        }

    def _pieces(self, memory: str, windows: set[_Window]) -> list[_Window]:
        """The buffers of a memory. Where it needs several, they overlap so that each window lies whole in one."""
        size = _padded(self._sizes[memory])
        if size <= self._buffer_bytes:
            return [_Window(memory, 0, size)]
        if memory in self._written:
            raise RuntimeError(
                f"it changes a tensor of {size / 2**20:.0f} MiB, and one buffer holds {self._buffer_bytes / 2**20:.0f} "
                "MiB; use a smaller `max_length` or smaller inputs"
            )
        pieces: list[_Window] = []
        for window in sorted(windows):
            if pieces and window.end - pieces[-1].start <= self._buffer_bytes:
                pieces[-1] = pieces[-1]._replace(end=max(pieces[-1].end, window.end))
            else:
                pieces.append(window)
        return pieces

    def as_json(self, whole: Iterable[str]) -> dict[str, Any]:
        """The runtime reads or writes the memories in `whole`, so each gets one buffer, whether it is bound or not."""
        used: dict[str, set[_Window]] = {memory: set() for memory in [FAULTS, *whole]}
        self._written |= used.keys()
        for plan in self._plans.values():
            for window in (window for _, windows in plan for window in windows):
                used.setdefault(window.memory, set()).add(window)
        buffers: list[dict[str, Any]] = []
        bindings: dict[_Window, list[int]] = {}
        for memory, windows in used.items():
            for piece in self._pieces(memory, windows):
                inside = (each for each in windows if piece.start <= each.start and each.end <= piece.end)
                bindings |= {each: [len(buffers), each.start - piece.start, each.end - each.start] for each in inside}
                buffers.append({"name": memory, "offset": piece.start, "bytes": piece.end - piece.start})
        plans = {
            name: [dispatch | {"bindings": [bindings[each] for each in windows]} for dispatch, windows in plan]
            for name, plan in self._plans.items()
        }
        shaders = [shader for _, shader in self._shaders.values()]
        return {"gridWidth": native.GRID_WIDTH, "shaders": shaders, "buffers": buffers, "plans": plans}


def _padded(size: int) -> int:
    """Kernels load 16 bytes at a time, and may so read past a tensor's last element."""
    return max(-(-size // _ALIGNMENT), 1) * _ALIGNMENT
