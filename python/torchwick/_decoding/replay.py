"""Most steps only add a token to each text of the step before. They can repeat its runs, and spare the host's work."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Replay:
    """Each action is a run of a recording, or moves the numbers that later runs upload on by a token."""

    actions: list[Callable[[], object]] = field(default_factory=list)
    times_left: float = math.inf

    def limit(self, times: int) -> None:
        """For a step whose runs would be wrong after that."""
        self.times_left = min(self.times_left, times)

    def play(self) -> None:
        self.times_left -= 1
        for action in self.actions:
            action()
