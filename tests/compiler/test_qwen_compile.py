"""A script written for torch-webgpu: the model stays on the CPU, and torch.compile runs it on the GPU."""

from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch_webgpu.compiler.webgpu_compiler import webgpu_backend
from torchwick._extension import native

from tests.support.helpers import stat, tiny_model

PROMPT = torch.tensor([[5, 17, 101, 42, 9]])


def greedy(model, tokens, count):
    for _ in range(count):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens


def assert_logits_match(actual, expected):
    assert actual.device.type == "cpu"
    assert actual.shape == expected.shape
    error = (actual - expected).abs()
    assert error.max() < 1e-3
    assert error.mean() < 1e-4


@pytest.fixture
def model():
    return tiny_model("Qwen2", tie_word_embeddings=True)


def test_both_import_paths_name_one_back_end():
    import torch_webgpu

    assert torch_webgpu.webgpu_backend is webgpu_backend


@pytest.mark.real_checkpoint
@torch.no_grad()
@pytest.mark.slow
def test_a_real_checkpoint_compiles_matches_the_cpu_and_generates(checkpoint):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer("The capital of France is", return_tensors="pt").input_ids
    compiled = torch.compile(model, backend=webgpu_backend)

    logits = compiled(prompt).logits
    assert logits.shape == (1, prompt.shape[1], model.config.vocab_size)
    assert_logits_match(logits, model(prompt).logits)
    assert stat("dispatches") >= 5 * model.config.num_hidden_layers
    assert stat("bytes_uploaded") >= sum(parameter.nbytes for parameter in model.parameters())

    tokens = greedy(compiled, prompt, 4)
    assert tokens.equal(greedy(model, prompt, 4))
    assert "Paris" in tokenizer.decode(tokens[0])
    assert stat("cpu_fallbacks") == 0


@pytest.mark.usefixtures("kernels")
@torch.no_grad()
@pytest.mark.slow_except("gpu-kernels")
def test_new_lengths_need_two_graphs_then_no_shader_and_one_readback(model):
    native.forget_shaders()
    counter = CompileCounterWithBackend(webgpu_backend)
    compiled = torch.compile(model, backend=counter)
    tokens = greedy(compiled, PROMPT, 2)
    torch.webgpu.reset_stats()
    lengths = [*range(7, 20), 31, 32, 33, 64, 65, 130, 257, 600]
    for length in lengths:
        tokens = torch.randint(211, (1, length))
        assert_logits_match(compiled(tokens).logits, model(tokens).logits)
    assert counter.frame_count <= 2
    assert stat("shaders_compiled") == 0
    assert stat("readbacks") == len(lengths)
    assert stat("bytes_uploaded") == 8 * sum(lengths)


@torch.no_grad()
def test_the_cache_comes_back_and_can_be_continued_on_the_cpu(model):
    cache = torch.compile(model, backend=webgpu_backend)(PROMPT[:, :-1]).past_key_values
    assert_logits_match(model(PROMPT[:, -1:], past_key_values=cache).logits, model(PROMPT).logits[:, -1:])


def test_generation_with_gradients_enabled(model):
    assert greedy(torch.compile(model, backend=webgpu_backend), PROMPT, 4).equal(greedy(model, PROMPT, 4))
    assert stat("readbacks") == 4


def test_gradients_match_the_cpu(model):
    def gradients(forward):
        return torch.autograd.grad(forward(PROMPT).logits.square().mean(), list(model.parameters()))

    torch.testing.assert_close(
        gradients(torch.compile(model, backend=webgpu_backend)), gradients(model), atol=1e-4, rtol=1e-3
    )


def merge_through_data(layer):
    layer.weight.data += 0.1 * torch.randn(layer.out_features, 2) @ torch.randn(2, layer.in_features)


def edit_one_element(layer):
    layer.weight[3, 40] += 1


def edit_one_element_through_data(layer):
    layer.weight.data[3, 40] += 1


def swap_the_data(layer):
    layer.weight.data = torch.randn_like(layer.weight)


@pytest.mark.parametrize("change", [merge_through_data, edit_one_element, edit_one_element_through_data, swap_the_data])
@torch.no_grad()
@pytest.mark.slow_except("*_element_through_data", "swap_the_data")
def test_only_a_changed_weight_uploads_again(model, change):
    compiled = torch.compile(model, backend=webgpu_backend)
    before = compiled(PROMPT).logits
    layer = model.model.layers[0].mlp.up_proj
    change(layer)
    torch.webgpu.reset_stats()
    after = compiled(PROMPT).logits
    assert stat("bytes_uploaded") == layer.weight.nbytes + PROMPT.nbytes
    assert not torch.allclose(before, after, atol=1e-3)
    assert_logits_match(after, model(PROMPT).logits)


def in_a_file(weight, folder):
    weight.data = (
        torch.from_file(str(folder / "weights"), shared=True, size=weight.numel()).view_as(weight).copy_(weight)
    )
    return np.memmap(folder / "weights", np.float32, shape=weight.shape)


@pytest.mark.parametrize(
    "alias_of",
    [
        lambda weight, _: weight.data.numpy(),
        lambda weight, _: torch.from_dlpack(weight.data),
        lambda weight, _: weight.data.share_memory_(),
        in_a_file,
    ],
    ids=["numpy", "dlpack", "shared", "file"],
)
@pytest.mark.parametrize("calls_before", [0, 1])
@torch.no_grad()
def test_a_write_through_an_alias_that_torch_does_not_see(alias_of, calls_before, tmp_path):
    table, ids = torch.nn.Embedding(20000, 16), torch.tensor([3, 19000])
    compiled = torch.compile(table, backend=webgpu_backend)
    for _ in range(calls_before):
        compiled(ids)
    alias = alias_of(table.weight, tmp_path)
    for value in (1.0, 2.0):
        compiled(ids)
        alias[19000, 5] = value
        assert compiled(ids)[1, 5] == value


@torch.no_grad()
def test_weights_that_stay_the_same_are_not_read_again(model):
    compiled = torch.compile(model, backend=webgpu_backend)
    compiled(PROMPT)
    with mock.patch.object(native, "content_hashes", wraps=native.content_hashes) as hashes:
        compiled(PROMPT)
    hashes.assert_called_once_with([])


@torch.no_grad()
def test_a_token_past_the_vocabulary_raises_and_the_model_still_works(model):
    compiled = torch.compile(model, backend=webgpu_backend)
    with pytest.raises(IndexError, match="index 211 is out of range"):
        compiled(PROMPT.masked_fill(PROMPT == 42, 211))
    assert_logits_match(compiled(PROMPT).logits, model(PROMPT).logits)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_mutated_inputs_and_buffers_change_on_the_cpu(mode):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total += x
            return self.total * x.mul_(2)

    with mode():
        counter, x = Counter(), torch.ones(3)
        compiled = torch.compile(counter, backend=webgpu_backend)
        assert [compiled(x)[0].item() for _ in range(3)] == [2, 12, 56]
    assert (counter.total[0], x[0]) == (7, 8)


def step_by_hand(weight):
    weight.data.add_(weight.grad, alpha=-0.1)


def fused_step(weight):
    torch.optim.Adagrad([weight], 0.1, fused=True).step()


@pytest.mark.parametrize(("step", "compiled_backward"), [(step_by_hand, True), (fused_step, False)])
def test_a_step_that_changes_few_rows_and_no_version_takes_effect(step, compiled_backward):
    table, ids = torch.nn.Embedding(5000, 16), torch.tensor([3, 40])
    compiled = torch.compile(table, backend=webgpu_backend)
    before = compiled(ids)
    (before if compiled_backward else table(ids)).sum().backward()
    step(table.weight)
    torch.testing.assert_close(compiled(ids), before - 0.1)
