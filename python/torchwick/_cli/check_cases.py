"""What `torchwick check` runs. A case returns its largest error against the CPU, as a share of the largest value."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5

import torchwick
from torchwick._extension import native
from torchwick._weights import quantized
from torchwick._weights.gguf.random_blocks import BLOCK_TYPES, random_blocks

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_ALLOWED = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
# Weights this small have block scales that are subnormal in f16.
_TINY = 2e-5


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], float]
    allowed: float = _ALLOWED[torch.float32]


def _error(actual: Tensor, expected: Tensor) -> float:
    actual = actual.cpu()
    if not expected.is_floating_point():
        return 0 if actual.equal(expected) else math.inf
    actual, expected, finite = actual.double(), expected.double(), expected.isfinite()
    same_elsewhere = (actual == expected) | (actual.isnan() & expected.isnan())
    if not torch.where(finite, actual.isfinite(), same_elsewhere).all():
        return math.inf
    return float((actual - expected)[finite].abs().max() / expected[finite].abs().max())


def _compare(function: Callable[..., Any], *inputs: Tensor) -> float:
    actual = function(*(each.to("webgpu") for each in inputs))
    expected = function(*(each.float() if each.is_floating_point() else each for each in inputs))
    if isinstance(expected, Tensor):
        return _error(actual, expected)
    return max(map(_error, actual, expected))


def _random(function: Callable[..., Any], *shapes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> float:
    return _compare(function, *(torch.randn(shape).to(dtype) for shape in shapes))


def _functions(x: Tensor, y: Tensor) -> list[Tensor]:
    return [x.exp(), x.abs().log(), x.sin(), x.tanh(), x.erf(), x / (y.abs() + 1), functional.silu(x), x.abs() ** y]


def _special_values() -> float:
    x = torch.tensor([0, 1.5, -2, math.inf, -math.inf, math.nan])
    return _compare(lambda x: [x[:, None] / x, x.exp(), x.maximum(x[:, None]), x.isnan(), x[:5].sort()[0]], x)


def _conversions() -> float:
    """Of every f16, bit for bit."""
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    halves = halves[~halves.isnan()]
    floats = halves.float() * 1.3
    return max(
        _error(halves.to("webgpu").float().view(torch.int32), halves.float().view(torch.int32)),
        _error(floats.to("webgpu").half().view(torch.int16), floats.half().view(torch.int16)),
    )


def _integers() -> float:
    x, y = torch.randint(-(2**40), 2**40, (500,)), torch.randint(1, 2**20, (500,))
    return _compare(lambda x, y: [x * y, x // y, x.sum(), x.to(torch.int8) + 1], x, y)


def _indexing() -> float:
    def use(table: Tensor, ids: Tensor) -> list[Tensor]:
        return [functional.embedding(ids, table), table.index_add(0, ids, table[ids] * 2)]

    return _compare(use, torch.randn(50, 24), torch.randint(50, (300,)))


def _attention(queries: int, keys: int, depth: int, dtype: torch.dtype) -> float:
    attend = partial(functional.scaled_dot_product_attention, is_causal=queries == keys, enable_gqa=True)
    return _random(attend, (1, 4, queries, depth), (1, 2, keys, depth), (1, 2, keys, depth), dtype=dtype)


def _attention_gradients(slopes: Tensor, *heads: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        query, key, value = (each.requires_grad_() for each in heads)
        output = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return torch.autograd.grad(output, heads, slopes)


def _experts(tokens: int, dtype: torch.dtype) -> float:
    weights, chosen = torch.rand(tokens, 4).topk(2)
    hidden, gate_up, down = (torch.randn(shape).to(dtype) for shape in ((tokens, 64), (4, 128, 64), (4, 64, 64)))
    gate, up = torch.einsum("tenk,tk->ten", gate_up.float()[chosen], hidden.float()).chunk(2, -1)
    expected = torch.einsum("tenk,tek,te->tn", down.float()[chosen], functional.silu(gate) * up, weights)
    inputs = (each.to("webgpu") for each in (hidden, chosen, weights, gate_up, down))
    return _error(torch.ops.torchwick.experts(*inputs, 0, 4), expected)


def _delta_rule(steps: int) -> float:
    def rule(query: Tensor, key: Tensor, value: Tensor, gates: Tensor, state: Tensor) -> Any:
        decay, beta = -gates[0].sigmoid(), gates[1].sigmoid()
        return qwen3_5.torch_recurrent_gated_delta_rule(query, key, value, decay, beta, state, True, True)

    return _random(rule, *[(1, steps, 2, 128)] * 3, (2, 1, steps, 2), (1, 2, 128, 128))


def _convolution(groups: int, dtype: torch.dtype) -> float:
    padded = partial(functional.conv2d, padding=1, groups=groups)
    return _random(padded, (2, 8, 12, 12), (16, 8 // groups, 3, 3), dtype=dtype)


def _random_weight(block_type: str, dtype: torch.dtype, deviation: float = 0.05) -> tuple[Tensor, Tensor]:
    """On the device, and as `gguf` decodes it."""
    blocks = random_blocks(block_type, (40, 256), deviation)
    expected = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[block_type]))
    return quantized.from_blocks(torch.from_numpy(blocks), block_type, expected.shape, dtype), expected


def _weight_format(block_type: str) -> float:
    errors = []
    for deviation in (0.05, _TINY):
        weight, expected = _random_weight(block_type, torch.float32, deviation)
        for x in (torch.randn(rows, 256) for rows in (1, 5, 70)):
            errors.append(_error(functional.linear(x.to("webgpu"), weight), functional.linear(x, expected)))
    return max(errors)


def _rounded_rows(block_type: str) -> float:
    """Only a plan that is compiled as for generation rounds its activations."""
    weight, expected = _random_weight(block_type, torch.bfloat16)

    def error(x: Tensor) -> float:
        rows, products = x.to("webgpu"), torch.empty(len(x), 40, device="webgpu")
        instance = native.Instance(native.Module({}), rows.device)
        instance.trace("matmul", lambda _: products.copy_(functional.linear(rows, weight)))
        instance.run("matmul")
        return _error(products, functional.linear(x.float(), expected))

    return max(error(torch.randn(rows, 256).bfloat16()) for rows in (2, 5))


def _generation(dtype: torch.dtype, is_hybrid: bool = False) -> float:
    """How far, by the CPU's logits, each generated token is from the best. Rounding may break a near tie."""
    sizes: dict[str, Any] = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 256, "head_dim": 128}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    delta_rule: dict[str, Any] = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    config: Any = transformers.Qwen3Config(**sizes)
    if is_hybrid:
        config = transformers.Qwen3_5TextConfig(
            **sizes, **delta_rule, layer_types=["linear_attention", "full_attention"]
        )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    reference, prompt = copy.deepcopy(model).float(), torch.randint(320, (1, 40)).to("webgpu")
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 16, "do_sample": False}
    tokens = torchwick.optimize(model).generate(prompt, **options).cpu()
    logits = reference(tokens).logits[0, 39:-1]
    return _error(logits.gather(1, tokens[0, 40:, None]), logits.amax(1, keepdim=True))


def _over_rows(x: Tensor) -> list[Tensor]:
    return [x.sum(1), x.amax(0), x.argmax(1), x.softmax(1), functional.rms_norm(x, x.shape[1:])]


def all_cases() -> Iterator[Case]:
    yield Case("functions", partial(_random, _functions, (999,), (999,)))
    yield Case("infinities and NaN", _special_values)
    yield Case("f16 conversions", _conversions)
    yield Case("integers", _integers)
    yield Case("reductions and norms", partial(_random, _over_rows, (7, 3000)))
    yield Case("scans", partial(_random, lambda x: x.cumsum(1), (3, 5000)))
    yield Case("sorting", partial(_random, lambda x: x.sort(stable=True), (3, 3000)))
    yield Case("indexing", _indexing)
    yield Case("depthwise convolution", partial(_convolution, 8, torch.float32))
    yield Case("causal convolution", partial(_random, qwen3_5.causal_conv1d_fn, (2, 200, 40), (200, 4)))
    yield Case("delta rule, 1 step", partial(_delta_rule, 1))
    yield Case("delta rule, 40 steps", partial(_delta_rule, 40))
    for name, dtype in _DTYPES.items():
        for kernel, rows in (("mat-vec", 1), ("mat-vec of 5 rows", 5), ("tiled matmul", 136)):
            product = partial(_random, functional.linear, (rows, 512), (520, 512), dtype=dtype)
            yield Case(f"{kernel}, {name}", product, _ALLOWED[dtype])
    for name in ("f32", "bf16"):
        dtype = _DTYPES[name]
        for kernel, run in {
            "decode attention": partial(_attention, 1, 700, 128),
            "decode attention, head of 256": partial(_attention, 1, 90, 256),
            "attention of 6 queries": partial(_attention, 6, 200, 64),
            "prompt attention": partial(_attention, 100, 100, 64),
            "convolution": partial(_convolution, 1),
            "experts, 1 token": partial(_experts, 1),
            "experts, 80 tokens": partial(_experts, 80),
        }.items():
            yield Case(f"{kernel}, {name}", partial(run, dtype), _ALLOWED[dtype])
    gradients = partial(_random, _attention_gradients, *[(1, 2, 100, 64)] * 4, dtype=torch.bfloat16)
    yield Case("attention's gradients, bf16", gradients, _ALLOWED[torch.bfloat16])
    for block_type in BLOCK_TYPES:
        yield Case(f"{block_type} weights", partial(_weight_format, block_type))
    for block_type in ("Q4_K", "Q8_0"):
        yield Case(f"{block_type} weights, 8-bit rows", partial(_rounded_rows, block_type), _ALLOWED[torch.bfloat16])
    yield Case("tiny Qwen3, f32", partial(_generation, torch.float32))
    yield Case("tiny Qwen3, bf16", partial(_generation, torch.bfloat16), 0.1)
    yield Case("tiny Qwen3.5, f32", partial(_generation, torch.float32, is_hybrid=True))
