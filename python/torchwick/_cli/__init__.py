"""The commands of `torchwick`, a file each. Their flags are in `_torchwick_startup/command.py`."""

from _torchwick_startup.command import main

__all__ = ["main"]
