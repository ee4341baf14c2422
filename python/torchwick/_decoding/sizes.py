"""A plan has fixed shapes, so counts are rounded up to size classes."""

from collections.abc import Callable

# The rows that the mat-vec takes at once.
SHORTEST_BATCH = 8
# Bounds the slots that are reserved and unused, of which each takes 144 KiB in an 8B model.
_LARGEST_STEP = 1024


def round_up_coarsely(count: int, smallest: int, per_doubling: int = 2) -> int:
    """To so many sizes between powers of two, or more where those are far apart."""
    step = max(smallest, min((1 << (count - 1).bit_length()) // (2 * per_doubling), _LARGEST_STEP))
    return -(-count // step) * step


def size_class(count: int) -> int:
    """A step of a few rows has kernels for its exact count."""
    return count if count < SHORTEST_BATCH else round_up_coarsely(count, SHORTEST_BATCH)


def batch_class(requests: int) -> int:
    """These lie closer together, since a row that pads a batch costs nearly as much as a request, in every step."""
    return requests if requests <= 2 * SHORTEST_BATCH else round_up_coarsely(requests, 1, per_doubling=4)


def size_classes(most: int, class_of: Callable[[int], int] = size_class) -> list[int]:
    return sorted({class_of(count) for count in range(1, most + 1)})
