"""The torch.compile back end."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from torchwick._compiler import shapes
from torchwick._compiler.host import HostGraph
from torchwick._compiler.layouts import keep_layouts_in_place
from torchwick._compiler.partition import partition_joint
from torchwick._compiler.parts import DeviceGraph
from torchwick._extension import native
from torchwick._graphs import device_types

_Runner = Callable[..., Any]

shapes.register()


def _weight_positions() -> set[int]:
    """The inputs of the graph being compiled that belong to a module, and that it only reads."""
    metadata = torch._guards.TracingContext.get().fw_metadata
    assert metadata is not None
    return {position for position in metadata.static_input_indices if not metadata.input_info[position].mutates_data}


def _is_quantized(value: Any) -> bool:
    """A subclass of tensors, or a sparse one, may have no storage to ask."""
    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_plain and native.block_format(value) is not None


def _compile_for_device(
    graph: GraphModule, inputs: Sequence[Any], is_checkpoint: bool = False, builds_ahead: bool = True
) -> _Runner:
    # A backward pass has hundreds of shaders, and training meets few of the sizes that they differ by.
    trains = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in inputs)

    def compile_graph(aten_graph: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(DeviceGraph(aten_graph, builds_ahead=builds_ahead and not trains))

    quantized = {place for place, each in enumerate(inputs) if _is_quantized(each)}
    partition = functools.partial(partition_joint, quantized=quantized, is_checkpoint=is_checkpoint)
    compile_both = aot_autograd(fw_compiler=compile_graph, partition_fn=partition, keep_inference_input_mutations=True)
    keep_layouts_in_place(graph)
    return compile_both(graph, inputs)


def _compile_for_host(graph: GraphModule, inputs: Sequence[Any]) -> _Runner:
    # What the forward pass returns after these is only saved for the backward pass, and can stay on the device.
    visible_outputs: int | None = None

    def partition(joint: GraphModule, joint_inputs: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        nonlocal visible_outputs
        visible_outputs = num_fwd_outputs
        return partition_joint(joint, joint_inputs, num_fwd_outputs=num_fwd_outputs, **options)

    def compile_forward(aten_graph: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(HostGraph(aten_graph, _weight_positions(), visible_outputs))

    def compile_backward(aten_graph: GraphModule, _: Sequence[Any]) -> Any:
        return make_boxed_func(HostGraph(aten_graph, set(), None))

    keep_layouts_in_place(graph)
    return aot_autograd(fw_compiler=compile_forward, bw_compiler=compile_backward, partition_fn=partition)(
        graph, inputs
    )


def checkpoint_backend(gm: GraphModule, example_inputs: Sequence[Any]) -> _Runner:
    """The backward pass repeats what it needs of the forward one."""
    return _compile_for_device(gm, example_inputs, is_checkpoint=True)


def block_backend(gm: GraphModule, example_inputs: Sequence[Any]) -> _Runner:
    """A picture or a sound comes in few sizes, so shaders are built only as they are needed."""
    if "webgpu" in device_types(gm, example_inputs):
        return _compile_for_device(gm, example_inputs, builds_ahead=False)
    return webgpu_backend(gm, example_inputs)


def webgpu_backend(gm: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None) -> _Runner:
    """Runs a graph on the GPU, whether its tensors are on `webgpu` or on the CPU. Every `mode` is the same."""
    devices = device_types(gm, example_inputs)
    if "webgpu" in devices:
        return _compile_for_device(gm, example_inputs)
    if others := devices - {"cpu", "meta"}:
        raise ValueError(
            f"the webgpu back end takes tensors on webgpu or on the CPU, not on {', '.join(sorted(others))}"
        )
    return _compile_for_host(gm, example_inputs)
