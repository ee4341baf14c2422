"""Traces any module at the shapes of its example inputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass
from torch.utils import _pytree as pytree

from torchwick._export.graphs import Graphs, refusal, twin_of
from torchwick._extension import native

# What crosses to JavaScript, where not every browser has arrays of 16-bit floats.
_CROSSING = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float32) | {
    dtype: dtype for dtype in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
}


def _variable_like(tensor: Tensor, what: str) -> Tensor:
    if tensor.dtype not in _CROSSING or tensor.numel() == 0:
        raise ValueError(
            f"cannot export {what} of {tensor.dtype} and shape {tuple(tensor.shape)}: it must have elements, "
            "which are integers, bools, or floats of at most 32 bits"
        )
    return torch.zeros(tensor.shape, dtype=_CROSSING[tensor.dtype], device="webgpu")


def _described(name: str, memory: str, variable: Tensor) -> dict[str, Any]:
    dtype = str(variable.dtype).removeprefix("torch.")
    return {"name": name, "memory": memory, "dtype": dtype, "shape": list(variable.shape)}


def _name_at(path: tuple[Any, ...]) -> str:
    """A field's or a key's, or else a position."""
    return ".".join(str(getattr(key, "name", getattr(key, "key", getattr(key, "idx", key)))) for key in path) or "0"


def _tensors_in(outputs: Any) -> dict[str, Tensor]:
    return {_name_at(path): leaf for path, leaf in pytree.tree_leaves_with_path(outputs) if isinstance(leaf, Tensor)}


def _dry_run(forward: Callable[..., Any], inputs: tuple[Tensor, ...]) -> dict[str, Tensor]:
    """The outputs have shapes, and no contents."""
    outputs: dict[str, Tensor] = {}
    native.dry_run(lambda: outputs.update(_tensors_in(forward(*inputs))))
    return outputs


def trace(model: nn.Module, example_inputs: Any) -> tuple[Graphs, dict[str, Any]]:
    """Also returns the manifest's `module`."""
    if not isinstance(example_inputs, tuple | list) or not all(isinstance(each, Tensor) for each in example_inputs):
        raise TypeError("`example_inputs` must be a tuple of tensors")
    inputs = {f"@input.{number}": _variable_like(each, "an input") for number, each in enumerate(example_inputs)}
    examples = tuple(each.detach().to("webgpu", copy=True).contiguous() for each in example_inputs)
    forward = twin_of(model).to("webgpu")
    try:
        # Under torch.export, libraries leave out their checks of values, and tensors made in `forward` become weights.
        program = torch.export.export(forward, examples, strict=False)
        forward = move_to_device_pass(program, torch.empty(0, device="webgpu").device).module()
        results = _dry_run(forward, examples)
    except Exception as error:
        raise refusal(model, error, lambda: _dry_run(forward, examples)) from error
    if not results:
        raise ValueError(f"cannot export {type(model).__name__}: it returns no tensor")
    outputs = {f"@output.{number}": _variable_like(each, "an output") for number, each in enumerate(results.values())}

    def run() -> None:
        arguments = (each.to(example.dtype) for each, example in zip(inputs.values(), examples, strict=True))
        for output, result in zip(outputs.values(), _tensors_in(forward(*arguments)).values(), strict=True):
            output.copy_(result)

    graphs = Graphs(forward, inputs | outputs)
    input_names = map(str, program.graph_signature.user_inputs)
    return graphs, {
        "plan": graphs.add("forward", run),
        "inputs": [_described(name, *each) for name, each in zip(input_names, inputs.items(), strict=True)],
        "outputs": [_described(name, *each) for name, each in zip(results, outputs.items(), strict=True)],
    }
