"""Chooses the weights that go into host memory for lack of room, by their sizes."""

import sys
from collections.abc import Mapping

from _torchwick_startup.extension import core

# In the order in which they leave the GPU. The first three are read rarely, or only in part.
KINDS = ("embeddings", "the vision tower", "encoders", "experts", "other matrices")


def limit_for(device: int, max_memory: int | None, reserve: int, most_share: float = 0.25) -> int:
    """The most that weights may take. The `reserve` gets at most that share of what is free."""
    if max_memory is not None:
        return max_memory
    free = core.free_memory(device)
    return sys.maxsize if free is None else free - min(reserve, int(free * most_share))


def readable(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def check_host(size: int) -> None:
    import psutil  # type: ignore[import-untyped]

    if size > (available := psutil.virtual_memory().available):
        raise core.OutOfMemoryError(
            f"out of memory: {readable(size)} of weights would have to go into host memory, of which "
            f"{readable(available)} are free; use a smaller quantisation, or close other programs"
        )


def leaving(sizes: Mapping[str, int], kinds: Mapping[str, str], limit: int) -> dict[str, str]:
    """Those of one device's weights that go, with their kinds. Only one that has a kind may."""
    excess, chosen = sum(sizes.values()) - limit, {}
    for name in sorted((each for each in kinds if each in sizes), key=lambda name: KINDS.index(kinds[name])):
        if excess > 0:
            chosen[name], excess = kinds[name], excess - sizes[name]
    return chosen


def report(staying: Mapping[int, int], sizes: Mapping[str, int], gone: Mapping[str, str]) -> None:
    """`staying` has the bytes on each device."""
    home, *others = staying
    line = f"torchwick: {readable(staying[home])} of weights go on {f'webgpu:{home}' if others else 'the GPU'}"
    line += "".join(f", {readable(staying[device])} on webgpu:{device}" for device in others)
    moved = {kind: sum(sizes[name] for name in gone if gone[name] == kind) for kind in KINDS}
    parts = ", ".join(f"{readable(size)} of {kind}" for kind, size in moved.items() if size)
    print(line + (f", and into host memory {parts}" if parts else ""), file=sys.stderr)
