"""Says whether a model's code will run on the device, so that our kernels may stand in for it."""

from typing import Any

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_compiling_for_webgpu() -> bool:
    """A model on the CPU shows no other sign of where it will run."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while backend is not None and getattr(backend, "__module__", "") != "torchwick._compiler":
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None)
    return backend is not None


def runs_on_device(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "webgpu" or (torch.compiler.is_dynamo_compiling() and _is_compiling_for_webgpu())
