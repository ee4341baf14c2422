"""What the `torchwick::experts` op needs from Python: shapes, a backward pass, and its place in transformers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


def _backward(gradient: Tensor, inputs: list[Tensor], chosen: Tensor, first: int, needs_weights: bool) -> list[Tensor]:
    """An expert at a time. The experts' own gradients are empty unless `needs_weights`."""
    hidden, weights, gate_up, down = inputs
    tokens, to_tokens = hidden.flatten(0, -2), gradient.flatten(0, -2)
    to_pairs, to_weights = tokens.new_zeros(chosen.numel(), tokens.shape[1]), weights.new_zeros(chosen.numel())
    to_gate_up, to_down = (each.new_zeros(each.shape if needs_weights else 0) for each in (gate_up, down))
    choices = chosen.flatten().cpu() - first
    for expert in choices[(choices >= 0) & (choices < len(down))].unique().tolist():
        pairs = (choices == expert).nonzero()[:, 0].to(hidden.device)
        rows, share = pairs // chosen.shape[-1], weights.flatten()[pairs, None].to(hidden.dtype)
        given, to_output = tokens[rows], to_tokens[rows]
        gate, up = linear(given, gate_up[expert]).chunk(2, dim=1)
        active, to_active = silu(gate) * up, to_output @ down[expert]
        to_weights[pairs] = (to_active * active).sum(1).to(weights.dtype)
        to_both = share * torch.cat([torch.ops.aten.silu_backward(to_active * up, gate), to_active * silu(gate)], dim=1)
        to_pairs[pairs] = to_both @ gate_up[expert]
        if needs_weights:
            to_gate_up[expert], to_down[expert] = to_both.T @ given, to_output.T @ (share * active)
    to_hidden = to_pairs.unflatten(0, (-1, chosen.shape[-1])).sum(1)
    return [to_hidden.view(hidden.shape), to_weights.view(weights.shape), to_gate_up, to_down]


def _backward_shapes(
    gradient: Tensor, inputs: list[Tensor], chosen: Tensor, first: int, needs_weights: bool
) -> list[Tensor]:
    return [each.new_empty(each.shape if needs_weights or number < 2 else 0) for number, each in enumerate(inputs)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.first, _ = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    hidden, chosen, weights, gate_up, down = ctx.saved_tensors
    needs_weights = any(ctx.needs_input_grad[3:5])
    to_hidden, to_weights, *to_experts = torch.ops.torchwick.experts_backward(
        gradient, [hidden, weights, gate_up, down], chosen, ctx.first, needs_weights
    )
    return to_hidden, None, to_weights, *(to_experts if needs_weights else (None, None)), None, None


def register() -> None:
    backward = "torchwick::experts_backward"
    torch.library.define(backward, torch.library.infer_schema(_backward, mutates_args=()))
    torch.library.impl(backward, "PrivateUse1", _backward)
    torch.library.register_fake(backward, _backward_shapes)
    torch.library.register_fake("torchwick::experts", lambda hidden, *_: hidden.new_empty(hidden.shape))
    torch.library.register_autograd("torchwick::experts", _differentiate, setup_context=_save)


def _is_compiling_for_webgpu() -> bool:
    """A model on the CPU shows no other sign of where it will run."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while backend is not None and getattr(backend, "__module__", "") != "torchwick._compiler":
        backend = getattr(backend, "_torchdynamo_orig_backend", None) or getattr(backend, "compiler_fn", None)
    return backend is not None


def ours_or(usual: Callable[..., Tensor], default_gate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An implementation of transformers' experts that leaves to `usual` those which the op cannot run."""
    from transformers.activations import SiLUActivation

    is_compiling_for_webgpu = torch.compiler.assume_constant_result(_is_compiling_for_webgpu)

    def is_swiglu(module: Any) -> bool:
        plain = module.has_gate and not (module.has_bias or module.is_transposed)
        plain = plain and not getattr(module, "has_post_expert_norm", False)
        gated = plain and type(module)._apply_gate is default_gate
        return bool(gated and isinstance(module.act_fn, (torch.nn.SiLU, SiLUActivation)))

    @functools.wraps(usual)
    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        on_device = hidden_states.device.type == "webgpu"
        ours = on_device or (torch.compiler.is_dynamo_compiling() and is_compiling_for_webgpu())
        if not (ours and is_swiglu(self)):
            return usual(self, hidden_states, top_k_index, top_k_weights)
        # Under autocast, the tokens may have another dtype than the weights.
        tokens = hidden_states.to(self.down_proj.dtype)
        # The number after the last expert's marks one that another rank holds.
        experts = self.gate_up_proj, self.down_proj, 0, self.down_proj.shape[0] + 1
        return torch.ops.torchwick.experts(tokens, top_k_index, top_k_weights, *experts).to(hidden_states.dtype)

    return forward
