"""One call of the fast `generate()`: the prompt in chunks, and then the C++ loop."""

from collections.abc import Callable
from typing import Any

import torch

from torchwick._decoding.sampling import Sampler
from torchwick._decoding.sizes import round_up_coarsely
from torchwick._extension import native
from torchwick._hf import attention
from torchwick._hf.cache import Cache, check_fit
from torchwick._hf.recordings import Recordings
from torchwick._hf.request import Request

# Over all rows. Longer chunks gain little, and hold up Ctrl-C and the display on a small GPU.
_CHUNK_TOKENS = 512
_SHORTEST_CHUNK = 8
_SLOTS_AHEAD = 256

Observer = Callable[[list[int]], list[int]]


class Decoder:
    """Raises NeedsSlowLoopError from `start`, before anything that a caller could see has happened."""

    def __init__(self, model: Any, recordings: Recordings, request: Request) -> None:
        self._model = model
        self._recordings = recordings
        self._request = request
        self._device = model.device
        self._rows = len(request.prompt)
        vocabulary = model.config.get_text_config().vocab_size
        self._known = request.past.get_seq_length() if request.keeps_cache else 0

        self._tokens = torch.empty(self._rows, 1, dtype=torch.long, device=self._device)
        self._ended = torch.tensor([[False]] * self._rows, device=self._device)
        self._padding = torch.tensor([request.padding or 0], device=self._device)
        self._position = torch.tensor([self._known], device=self._device)
        self._starts = request.starts.to(self._device)
        self._logits = torch.empty(self._rows, vocabulary, dtype=torch.float32, device=self._device)
        self._sampler = Sampler(request.settings, request.prompt, request.end_tokens, vocabulary, self._device)

    def start(self) -> None:
        """Reads the prompt."""
        request, length = self._request, self._request.prompt.shape[1]
        if not self._recordings.shapes:
            self._recordings.record(self._model, self._learn_shapes, [self._tokens], False)
        if request.keeps_cache:
            check_fit(request.past, self._recordings.shapes, self._rows)
        self.cache = Cache(self._recordings.shapes, self._rows, self._device)
        width = max(_CHUNK_TOKENS // self._rows // _SHORTEST_CHUNK, 1) * _SHORTEST_CHUNK
        chunks = request.prompt[:, self._known :].split(width, dim=1)
        padded = length - chunks[-1].shape[1] + round_up_coarsely(chunks[-1].shape[1], _SHORTEST_CHUNK)
        self.cache.reserve(max(padded, min(request.max_length - 1, length + _SLOTS_AHEAD)))
        if request.keeps_cache:
            self.cache.read_from(request.past)

        self._step()
        self._prepare_growth()
        for number, chunk in enumerate(chunks):
            # Queued chunks could not be interrupted.
            if number > 0:
                native.synchronize(self._device.index)
            self._prefill(chunk)

    def _learn_shapes(self) -> None:
        _, self._recordings.shapes = attention.forward(self._model, self._tokens, self._position, self._starts, [])

    def _plan(self, kind: Any, sizes: Any, function: Callable[[], Any], arguments: list[torch.Tensor]) -> Any:
        return self._recordings.find_or_record(self._model, (kind, self._rows), sizes, function, arguments)

    def _prepare_growth(self) -> None:
        """Builds the shaders that copy a full cache into a larger one, so that a long reply never waits for them."""
        if ("grow", self._rows) not in self._recordings.kinds:
            keys = self.cache.tensors[0]
            old, new = (keys.new_empty(*keys.shape[:2], slots, keys.shape[3]) for slots in (8, 16))
            self._plan("grow", None, lambda: new[:, :, :8].copy_(old), [old, new])

    def _prefill(self, chunk: torch.Tensor) -> None:
        count = chunk.shape[1]
        width = round_up_coarsely(count, _SHORTEST_CHUNK)
        tokens = torch.nn.functional.pad(chunk, (0, width - count)).to(self._device)
        last = torch.tensor([count - 1], device=self._device)

        def prefill() -> None:
            logits, _ = attention.forward(self._model, tokens, self._position, self._starts, self.cache.tensors, last)
            self._logits.copy_(logits)
            self._position += last + 1

        arguments = [tokens, last, self._position, self._starts, self._logits, *self.cache.tensors]
        self._plan("prefill", (width, self.cache.capacity), prefill, arguments).run(arguments)
        self.cache.length += count

    def _choose_first(self) -> None:
        def choose() -> None:
            self._tokens.copy_(self._sampler.choose(self._logits, self._position))

        arguments = [self._tokens, self._logits, self._position, *self._sampler.tensors]
        self._plan(("choose", self._sampler.structure), None, choose, arguments).run(arguments)

    def _step(self) -> tuple[Any, list[torch.Tensor]]:
        def step() -> None:
            tokens = torch.where(self._ended, self._padding, self._tokens)
            logits, _ = attention.forward(self._model, tokens, self._position, self._starts, self.cache.tensors)
            self._tokens.copy_(self._sampler.choose(logits, self._position + 1))
            self._position += 1

        state = [self._tokens, self._ended, self._padding, self._position, self._starts]
        arguments = [*state, *self._sampler.tensors, *self.cache.tensors]
        return self._plan(("step", self._sampler.structure), self.cache.capacity, step, arguments), arguments

    def run(self, observer: Observer | None) -> torch.Tensor:
        """Returns the new tokens, on the CPU."""
        loop = native.DecodeLoop(self._rows, self._request.end_tokens, self._request.padding, True)
        self._sampler.reserve_random_numbers(self._request.max_length - self._request.prompt.shape[1])
        try:
            self._choose_first()
            self._decode(loop, observer)
        finally:
            tokens = torch.tensor(loop.tokens(), dtype=torch.long, device="cpu").view(-1, self._rows).t()
            self._sampler.return_random_numbers(tokens.shape[1])
        self.cache.length = self._request.prompt.shape[1] + tokens.shape[1] - 1
        return tokens

    def _decode(self, loop: Any, observer: Observer | None) -> None:
        """In stretches that each end when the cache is full."""
        final_length = self._request.max_length - 1
        step, arguments = self._step()
        while True:
            steps = max(min(final_length, self.cache.capacity) - self.cache.length, 0)
            step.repeat(arguments, loop, steps, observer)
            self.cache.length += steps
            if loop.has_ended() or self.cache.length >= final_length:
                return
            del arguments
            self.cache.reserve(self.cache.length + 1)
            step, arguments = self._step()
            step.run(arguments)
            self.cache.length += 1
