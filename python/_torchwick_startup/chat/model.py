"""What a chat needs of a model, whether torch has loaded it or it comes from the cache of plans."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from _torchwick_startup.chat.pictures import Eyes
from _torchwick_startup.chat.prompts import Prompt
from _torchwick_startup.extension import core


class Sampling(NamedTuple):
    """With the names and the defaults that transformers has."""

    do_sample: bool = False
    temperature: float = 1
    top_k: int = 50
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1


class Facts(NamedTuple):
    context: int | None
    vocabulary: int
    end_tokens: list[int]
    # The words of a mask, if the model suppresses any token.
    allowed: list[int]
    # The fields of the default `Sampling`, by command.
    sampling: dict[str, dict[str, Any]]


class Turn(NamedTuple):
    prompt: Prompt
    max_length: int
    sampling: Sampling
    seed: int
    # How many tokens have been drawn from that seed.
    drawn: int

    def request(self, facts: Facts, offsets: Sequence[int] = ()) -> core.Request:
        """It draws what generate() would, after `torch.manual_seed`."""
        given, tokens = self.sampling, self.prompt.tokens
        sampling = core.Sampling(
            repetition_penalty=given.repetition_penalty,
            allowed=facts.allowed,
            temperature=given.temperature if given.do_sample else 0,
            top_k=min(given.top_k, core.NO_LIMIT),
            top_p=given.top_p,
            min_p_last=given.min_p,
            seed=self.seed,
            counter=(self.drawn - len(tokens)) * facts.vocabulary,
            stride=facts.vocabulary,
        )
        padded = [*offsets, *[0] * (core.MOST_AXES - len(offsets))]
        return core.Request(
            text=tokens, max_length=min(self.max_length, core.NO_LIMIT), sampling=sampling, offsets=padded
        )


class Model(Protocol):
    facts: Facts
    # As transformers' is called.
    tokenizer: Any

    def eyes(self) -> Eyes | None:
        """None if it would have to be loaded again, with its vision tower."""

    def reply(self, turn: Turn, see: Callable[[int], None]) -> None:
        """It prefills only what it does not hold yet. After any exception it can go on."""

    def clear(self) -> None: ...

    def keep(self) -> None:
        """Puts what the cache of plans lacks there."""
