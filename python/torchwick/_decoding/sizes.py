"""A plan has fixed shapes, so counts are rounded up to size classes."""

# The rows that the mat-vec takes at once.
SHORTEST_BATCH = 8
# Bounds the slots that are reserved and unused, of which each takes 144 KiB in an 8B model.
_LARGEST_STEP = 1024


def round_up_coarsely(count: int, smallest: int) -> int:
    """To two sizes between powers of two, or more where those are far apart."""
    step = max(smallest, min(1 << max((count - 1).bit_length() - 2, 0), _LARGEST_STEP))
    return -(-count // step) * step


def size_class(count: int) -> int:
    """A step of a few rows has kernels for its exact count."""
    return count if count < SHORTEST_BATCH else round_up_coarsely(count, SHORTEST_BATCH)


def size_classes(most: int) -> list[int]:
    return sorted({size_class(count) for count in range(1, most + 1)})
