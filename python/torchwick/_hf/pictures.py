"""Prompts with pictures or sounds. The model's own code embeds them eagerly, and plans then run its decoder on chunks.

What the decoder gets for each token is *embedded*: tensors of (rows, columns, ...), by the names of its arguments.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.step import Step, recorded_step
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

_FOR_EACH_TOKEN = ("inputs_embeds", "ple_input_ids")
# A step has its own of these.
_OF_A_STEP = {CACHE_ARGUMENT, "attention_mask", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
# Qwen3-VL adds more of a picture to the outputs of its first layers.
_DEEPSTACK = "deepstack_visual_embeds"


class _DecoderReached(Exception):
    pass


def _embedded(decoder: Any, arguments: dict[str, Any], mask: Tensor | None) -> dict[str, Tensor] | None:
    """None if the decoder gets anything that a step lacks, such as a mask under which a picture sees all of itself."""
    given = {name: each for name, each in arguments.items() if each is not None and each is not False}
    own_mask = given.get("attention_mask", mask)
    if own_mask is not mask and not (isinstance(own_mask, Tensor) and mask is not None and own_mask.equal(mask)):
        return None
    if not {"inputs_embeds", "position_ids"} <= given.keys():
        return None
    embedded = {name: given.pop(name) for name in _FOR_EACH_TOKEN if name in given}
    inputs, positions = embedded["inputs_embeds"], given.pop("position_ids")
    embedded["position_ids"] = positions.expand(*positions.shape[:-2], *inputs.shape[:2]).movedim((-2, -1), (0, 1))
    if hasattr(decoder, "_deepstack_process"):
        places = given.pop("visual_pos_masks", None)
        for layer, added in enumerate(given.pop(_DEEPSTACK, ())):
            embedded[f"{_DEEPSTACK}.{layer}"] = decoder._deepstack_process(torch.zeros_like(inputs), places, added)
    return embedded if given.keys() <= _OF_A_STEP else None


def embed_or_prefill(model: Any, prefill: Callable[[], Any], mask: Tensor | None, columns: int) -> Any:
    """Runs the model's own `prefill` as far as its decoder, and returns what is embedded for these columns.

    Where plans cannot go on from there, it runs to its end, and its outputs are returned.
    """
    thread, decoder = threading.get_ident(), model.get_decoder()

    def stop(_module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if threading.get_ident() == thread and not args:
            embedded = _embedded(decoder, kwargs, mask)
            if embedded and all(each.shape[1] == columns for each in embedded.values()):
                raise _DecoderReached(embedded)

    try:
        with decoder.register_forward_pre_hook(stop, with_kwargs=True):
            return prefill()
    except _DecoderReached as reached:
        return reached.args[0]


@contextlib.contextmanager
def given_to_decoder(model: Any, step: Step, embedded: Mapping[str, Tensor]) -> Iterator[None]:
    """In the place of what the model makes of the step's tokens. Another thread may be running the model too."""
    arguments = {name: each for name, each in embedded.items() if not name.startswith(_DEEPSTACK)}
    arguments["position_ids"] = arguments["position_ids"].movedim((0, 1), (-2, -1))

    def replace(_module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return (args, kwargs | {"input_ids": None} | arguments) if recorded_step() is step else None

    def add(added: Tensor, _module: Any, _inputs: Any, hidden: Tensor) -> Tensor | None:
        return hidden + added.to(hidden.device) if recorded_step() is step else None

    decoder = model.get_decoder()
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(decoder.register_forward_pre_hook(replace, with_kwargs=True, prepend=True))
        for name in embedded.keys() - arguments.keys():
            layer = decoder.layers[int(name.rpartition(".")[2])]
            hooks.enter_context(layer.register_forward_hook(functools.partial(add, embedded[name])))
        yield
