"""Keeps the device out of programs that never name it.

torch makes any plug-in device its accelerator, and libraries then move a CPU program's models and collectives there
unasked. So until the program imports torchwick or opens the device, those libraries are told that there is none.
"""

import sys
from types import FrameType

from torchwick._extension import native

_LIBRARIES = {"torch", "transformers", "accelerate", "peft"}
# Their functions only pass a question on.
_GO_BETWEENS = ("torchwick.", "torch.accelerator")


def is_named() -> bool:
    """Autoload registers the device without leaving the package among the imported ones."""
    return "torchwick" in sys.modules or bool(native.is_initialized())


def _module_of(frame: FrameType) -> str:
    return str(getattr(frame.f_globals.get("__spec__"), "name", ""))


def is_hidden_from_caller() -> bool:
    """A program that asks for the accelerator itself always gets it."""
    if is_named():
        return False
    frame = sys._getframe()
    while frame.f_back is not None and _module_of(frame).startswith(_GO_BETWEENS):
        frame = frame.f_back
    asker = _module_of(frame)
    # torch.get_device_module gives every later caller its first answer.
    return asker != "torch" and asker.partition(".")[0] in _LIBRARIES
