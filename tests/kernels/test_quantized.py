"""Quantised tensors, against the `gguf` package's own arithmetic."""

import copy
import io

import gguf
import numpy as np
import pytest
import torch
import torchwick
import transformers
from gguf_files import BLOCK_TYPES, random_blocks
from torch.nn.functional import embedding, linear
from torchwick._extension import native
from torchwick._weights import quantized

from tests.support.experts import by_loop, by_op, mixture, problem
from tests.support.helpers import DEVICE, assert_same, moved, stat, tiny_model
from tests.support.quantized import OFTEN_TESTED, pair, rounded


@pytest.mark.parametrize("block_type", BLOCK_TYPES)
def test_every_type_in_every_kernel(gpu_kernels, block_type):
    depth = 3 * gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[block_type]][0]
    weight, expected = pair(block_type, 37, depth)
    assert_same(weight, expected, 1e-6)
    ids = torch.tensor([[36, 0, 11]])
    assert_same(embedding(ids.to(DEVICE), weight), embedding(ids, expected), 1e-6)
    for rows in (1, 5, 70):
        x = torch.randn(rows, depth)
        torch.webgpu.reset_stats()
        assert_same(linear(x.to(DEVICE), weight), linear(x, expected))
        # A few tiles split their depth, and a second dispatch adds the splits up.
        assert stat("dispatches") == (2 if rows > 32 and depth > 256 else 1)


@pytest.mark.parametrize(("block_type", "depth"), [("Q4_0", 5120), ("Q4_0", 2080), ("Q6_K", 2560), ("Q4_K", 17408)])
def test_rows_that_are_no_multiple_of_a_team(gpu_kernels, block_type, depth):
    weight, expected = pair(block_type, 37, depth)
    x = 0.1 * torch.randn(1, depth)
    assert_same(linear(x.to(DEVICE), weight), linear(x, expected), 1e-4)


@pytest.mark.parametrize("block_type", ["Q4_K", "IQ1_S", "MXFP4"])
def test_a_tensor_of_several_chapters_and_its_way_back_to_blocks(block_type):
    data, kind = random_blocks(block_type, (97, 512)), gguf.GGMLQuantizationType[block_type]
    whole, expected = torch.from_numpy(np.tile(data, (350, 1))), torch.from_numpy(gguf.dequantize(data, kind))
    weight, ids = (
        quantized.from_blocks(whole, block_type, (33950, 512), torch.float32),
        torch.tensor([32767, 32768, 33949]),
    )
    assert_same(embedding(ids.to(DEVICE), weight), expected[ids % 97], 1e-6)
    assert quantized.to_blocks(weight).flatten().equal(whole.flatten())


@pytest.mark.parametrize(
    "block_type", [pytest.param(each, marks=() if each in OFTEN_TESTED else pytest.mark.slow) for each in BLOCK_TYPES]
)
def test_every_type_in_experts(gpu_kernels, block_type):
    stacks, expected = zip(pair(block_type, 3, 512, 256), pair(block_type, 3, 256, 256), strict=True)
    for tokens in (1, 30):
        routing = problem(tokens, count=3, width=256)[:3]
        assert_same(by_op(*moved(routing, DEVICE), *stacks), by_loop(*routing, *expected), 1e-4)


@pytest.mark.parametrize(("width", "inner"), [(2048, 768), (4352, 64)])
def test_experts_longer_than_a_team_reads_at_once(gpu_kernels, width, inner):
    stacks, expected = zip(pair("Q4_0", 3, 2 * inner, width), pair("Q4_0", 3, width, inner), strict=True)
    routing = [0.1 * torch.randn(1, width), torch.tensor([[2, 0, 1]]), torch.rand(1, 3)]
    assert_same(by_op(*moved(routing, DEVICE), *stacks), by_loop(*routing, *expected), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("columns", [9, 4100])
def test_16_bit_inputs_and_mixed_types_in_one_dispatch(kernels, dtype, columns):
    weights, expected = zip(*(pair(kind, columns, 512, dtype=dtype) for kind in ("Q4_K", "Q6_K", "Q5_0")), strict=True)
    x = torch.randn(1, 512).to(dtype)
    products = torch.compile(lambda x, weights: [linear(x, each) for each in weights], backend="webgpu")
    torch.webgpu.reset_stats()
    assert_same(products(x.to(DEVICE), weights), [linear(x.float(), each).to(dtype) for each in expected])
    assert stat("dispatches") == 1


def test_a_compiled_graph_tells_formats_apart():
    product, x = torch.compile(linear, backend="webgpu"), torch.randn(2, 64)
    for weight, expected in (
        pair("Q4_0", 8, 64),
        pair("IQ4_NL", 8, 64),
        (torch.eye(8, 64).to(DEVICE), torch.eye(8, 64)),
    ):
        assert_same(product(x.to(DEVICE), weight), linear(x, expected))


@pytest.mark.parametrize(("block_type", "columns", "copies"), [("Q8_0", 1056, 1300), ("IQ3_S", 1024, 3300)])
def test_a_table_larger_than_one_binding(block_type, columns, copies):
    if torch.webgpu.get_device_properties().max_binding_bytes > 2**27:
        pytest.skip("TORCHWICK_LIMITS=core runs this")
    data, rows = random_blocks(block_type, (97, columns)), 97 * copies
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[block_type]))
    whole = torch.from_numpy(np.tile(data, (copies, 1)))
    weight = quantized.from_blocks(whole, block_type, (rows, columns), torch.float32)
    ids, x = torch.tensor([0, rows // 2 - 1, rows // 2, rows - 1]), torch.randn(1, columns)
    assert_same(embedding(ids.to(DEVICE), weight), expected[ids % 97], 1e-6)
    assert_same(linear(x.to(DEVICE), weight), linear(x, expected).repeat(1, copies))


def test_it_reads_as_any_tensor_does(kernels):
    before = torch.webgpu.memory_allocated()
    weight, expected = pair("Q4_0", 96, 1024)
    assert torch.webgpu.memory_allocated() - before < expected.nbytes / 6
    x = torch.randn(40, 96)
    assert_same([weight[3:, 5::7], weight.T.sum(0)], [expected[3:, 5::7], expected.T.sum(0)])
    assert_same(x.to(DEVICE) @ weight, x @ expected)
    assert_same(linear(x.to(DEVICE), weight[:, 4:100]), linear(x, expected[:, 4:100]))
    file = io.BytesIO()
    torch.save(weight, file)
    assert_same([torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(weight)], [expected, expected])


@pytest.mark.parametrize(
    "misuse",
    [
        lambda weight: weight.add_(1),
        lambda weight: weight[1].zero_(),
        lambda weight: weight.copy_(torch.ones(4, 64)),
        lambda weight: weight.view(torch.int32) + 1,
        lambda weight: torch.compile(lambda tensor: tensor.mul_(2), backend="webgpu")(weight),
    ],
)
def test_it_cannot_be_changed_or_reinterpreted(misuse):
    weight, expected = pair("Q8_0", 4, 64)
    with pytest.raises(RuntimeError, match="quantised weights cannot"):
        misuse(weight)
    assert_same(weight, expected, 1e-6)


@pytest.mark.parametrize("block_type", ["Q8_0", "Q5_0", "Q4_0"])
def test_quantising_rounds_as_gguf_does(block_type):
    """A GPU's division may differ in the last bit, which moves a rare weight by one level."""
    values = torch.randn(50, 96)
    values[7] = 0
    error = (quantized.quantize(values, block_type).cpu() - rounded(values, block_type)).abs()
    assert (error > 1e-6).float().mean() < 0.01
    assert error.max() < values.abs().max() / (120 if block_type == "Q8_0" else 7)


@pytest.mark.parametrize("way", ["optimize", "load"])
@pytest.mark.parametrize("sparse", [False, True])
def test_quantising_a_model(tmp_path, way, sparse):
    plain = mixture("qwen3") if sparse else tiny_model("Qwen2", tie_word_embeddings=True)
    plain.save_pretrained(tmp_path / "plain")
    if way == "load":
        model = torchwick.load(tmp_path / "plain", quantize="q4_0")
    else:
        model = torchwick.optimize(torchwick.optimize(copy.deepcopy(plain), quantize="q4_0"), quantize="q4_0")

    layer = model.model.layers[0]
    weights = [model.lm_head.weight, layer.self_attn.q_proj.weight, layer.input_layernorm.weight]
    weights += (
        [layer.mlp.experts.gate_up_proj, layer.mlp.gate.weight]
        if sparse
        else [layer.mlp.up_proj.weight, layer.mlp.down_proj.weight]
    )
    assert [*map(native.block_format, weights)] == ["Q8_0", "Q4_0", None, "Q4_0", None]
    assert (model.lm_head.weight is model.model.embed_tokens.weight) != sparse
    assert not weights[1].requires_grad
    assert (weights[1].cpu() - rounded(plain.model.layers[0].self_attn.q_proj.weight, "Q4_0")).abs().mean() < 1e-4

    model.save_pretrained(tmp_path / "saved")
    saved, prompt = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), torch.tensor([[5, 9, 100]])
    tokens = model.generate(prompt.to(DEVICE), max_new_tokens=8)
    assert tokens.tolist() == saved.generate(prompt, max_new_tokens=8).tolist()
    assert_same(model.to("cpu")(prompt).logits, saved(prompt).logits)


def test_bad_requests_to_quantise_change_nothing(monkeypatch):
    model = tiny_model("Llama")
    expected = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="'q8_0' or 'q4_0', not 'int4'"):
        torchwick.optimize(model, quantize="int4")

    def run_out(tensor, block_type, *_, quantize=quantized.quantize):
        if tensor.data_ptr() == model.lm_head.weight.data_ptr():
            raise torch.OutOfMemoryError("full")
        return quantize(tensor, block_type)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError, match="do not fit"):
        patch.setattr(quantized, "quantize", run_out)
        torchwick.optimize(model, quantize="q8_0")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match="already quantised, as Q8_0"):
        torchwick.optimize(torchwick.optimize(model, quantize="q8_0"), quantize="q4_0")
