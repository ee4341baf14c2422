"""Chooses the batch and the checkpointing that fit the GPU, from the memory that short steps take."""

import contextlib
import gc
import inspect
from typing import Any, NamedTuple

import torch

from torchwick import _device

# In each step of the optimizer.
EXAMPLES = 8
_LONGEST_TRIAL = 512
# A larger batch is no faster.
_ENOUGH_TOKENS = 4096
# For the pool's rounding, and for the parts of a step that grow faster than its length.
_USABLE_SHARE = 0.9


class Choice(NamedTuple):
    batch: int
    checkpoints: bool
    offloads: bool

    def __str__(self) -> str:
        where = (
            "checkpoints in host memory"
            if self.offloads
            else "checkpointing"
            if self.checkpoints
            else "no checkpointing"
        )
        return f"{EXAMPLES} examples a step, {self.batch} at once, with {where}"


def _enabling(model: Any) -> Any:
    """transformers has renamed these."""
    return getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable


def set_checkpointing(model: Any, checkpoints: bool, offloads: bool) -> None:
    if checkpoints:
        _enabling(model)({"use_reentrant": False}, **({"offload": True} if offloads else {}))
    elif model.supports_gradient_checkpointing:
        (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()


def _peak_of_a_step(model: Any, length: int) -> int:
    tokens = torch.arange(length, device=model.device)[None] % model.config.get_text_config().vocab_size
    before = _device.memory_allocated()
    _device.reset_peak_memory_stats()
    with torch.autocast("webgpu", model.dtype) if model.dtype != torch.float32 else contextlib.nullcontext():
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return _device.max_memory_allocated() - before


def _most_tokens(model: Any, longest: int, room: float) -> int:
    """Memory is linear in the length, so two trials tell it for any."""
    length = max(min(longest, _LONGEST_TRIAL), 2)
    while length > 1:
        try:
            # The first step also times its kernels, and makes the gradients, whose growth would hide the checkpoints'.
            _, half, whole = (_peak_of_a_step(model, each) for each in (length, length // 2, length))
        except torch.OutOfMemoryError:
            length //= 2
        else:
            for_each = max(whole - half, 1) / (length - length // 2)
            return max(int(length + (room - whole) / for_each), 0)
        finally:
            model.zero_grad()
        gc.collect()
    return 0


def _room_for(model: Any, free: int) -> float:
    """What a step's activations may take of the bytes that the weights leave free."""
    # Each weight that learns has a gradient, and two numbers in AdamW.
    return free * _USABLE_SHARE - 3 * sum(each.nbytes for each in model.parameters() if each.requires_grad)


def choose(model: Any, longest: int) -> Choice:
    """The fastest that fits. `model` is a PEFT model, in training mode."""
    _device.empty_cache()
    room, base = _room_for(model, _device.mem_get_info()[0]), model.get_base_model()
    ways = [(False, False)]
    if base.supports_gradient_checkpointing:
        ways += [(True, False), (True, True)][: 1 + ("offload" in inspect.signature(_enabling(base)).parameters)]
    most = 0
    for checkpoints, offloads in ways:
        set_checkpointing(base, checkpoints, offloads)
        most = max(most, tokens := _most_tokens(model, longest, room))
        if tokens >= longest:
            batches = [size for size in range(1, EXAMPLES + 1) if EXAMPLES % size == 0]
            fitting = [size for size in batches if size * longest <= max(min(tokens, _ENOUGH_TOKENS), longest)]
            return Choice(fitting[-1], checkpoints, offloads)
    way_out = f"--max-length {most} would fit, and more would with" if most > 1 else "use"
    raise torch.OutOfMemoryError(
        f"the longest example has {longest} tokens, which do not fit on the GPU; "
        f"{way_out} --quantize or a lower --max-memory"
    )
