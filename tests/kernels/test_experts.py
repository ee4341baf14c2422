"""The experts op against a loop over experts on the CPU, and transformers' mixtures against their own CPU runs."""

import copy

import pytest
import torch
import torchwick
from torchwick._extension import native
from torchwick._weights import quantized

from tests.support.experts import MIXTURES, by_loop, by_op, mixture, problem
from tests.support.helpers import DEVICE, FLOATS, assert_same, fuses_whole_layers, moved, stat, tiny_model

PROMPT = torch.tensor([[0, 0, 0, 5, 17, 101, 42], [8, 3, 77, 21, 200, 6, 54]])


def compare(tensors):
    on_device = moved(tensors, DEVICE)
    torch.webgpu.reset_stats()
    actual = by_op(*on_device)
    assert stat("dispatches") > 0
    assert stat("readbacks") == 0
    assert_same(actual, by_loop(*tensors))
    assert actual.cpu().equal(by_op(*on_device).cpu())


@pytest.mark.parametrize("tokens", [1, 5, 20, 150])
@pytest.mark.parametrize("dtype", FLOATS)
def test_few_and_many_tokens(kernels, tokens, dtype):
    compare(problem(tokens, dtype=dtype))


@pytest.mark.parametrize("tokens", [1, 9, 100])
@pytest.mark.parametrize("sizes", [(3, 2, 7, 6), (1, 1, 1, 1), (5, 5, 130, 2), (3, 3, 1100, 700)])
def test_awkward_sizes(kernels, tokens, sizes):
    compare(problem(tokens, *sizes))


def test_more_tokens_than_one_pass_takes():
    compare(problem(8195, width=4, inner=4))


@pytest.mark.parametrize("tokens", [3, 12, 140])
def test_all_tokens_on_one_expert_read_no_other(kernels, tokens):
    tensors = problem(tokens)
    tensors[1][:] = 4
    for stack in tensors[3:]:
        stack[[0, 1, 2, 3, 5]] = torch.nan
    compare(tensors)


@pytest.mark.parametrize("tokens", [1, 4, 12, 140])
def test_slices_of_the_experts_add_up(kernels, tokens):
    *routing, gate_up, down = moved(tensors := problem(tokens), DEVICE)
    parts = [by_op(*routing, gate_up[a:b], down[a:b], first=a, total=6) for a, b in [(0, 1), (1, 4), (4, 6)]]
    assert_same(sum(parts), by_loop(*tensors))


@pytest.mark.parametrize("tokens", [4, 12])
def test_an_expert_that_is_elsewhere_adds_nothing_whatever_its_share(kernels, tokens):
    hidden, chosen, weights, gate_up, down = problem(tokens)
    expected = by_loop(hidden, chosen, weights.masked_fill(chosen >= 3, 0), gate_up, down)
    given = [hidden, chosen, weights.masked_fill(chosen >= 3, torch.inf), gate_up[:3], down[:3]]
    assert_same(by_op(*moved(given, DEVICE), total=6), expected)


@pytest.mark.parametrize(("tokens", "count"), [(9, 32), (9, 16), (12, 6)], ids=["apart", "twos", "fours"])
def test_experts_that_are_all_elsewhere_give_zeros_whatever_was_in_memory(kernels, tokens, count):
    hidden, chosen, _, up, _ = moved(tensors := problem(tokens, count), DEVICE)
    expected = torch.einsum("td,tkcd->tkc", tensors[0], tensors[3][tensors[1]]).flatten(0, 1)
    assert_same(torch.ops.torchwick.enter_experts(hidden, chosen, up), expected)
    assert_same(
        torch.ops.torchwick.enter_experts(hidden, torch.full_like(chosen, count), up), torch.zeros_like(expected)
    )


@pytest.mark.parametrize("shape", [(2, 3), (4, 5), (0, 5)])
def test_batches_of_sequences_keep_their_shape(shape):
    tensors = problem(shape[0] * shape[1])
    tensors[:3] = [tensor.unflatten(0, shape) for tensor in tensors[:3]]
    assert_same(by_op(*moved(tensors, DEVICE)), by_loop(*tensors))


@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_larger_than_one_binding(kernels, tokens):
    if torch.webgpu.get_device_properties().max_binding_bytes > 2**27:
        pytest.skip("TORCHWICK_LIMITS=core runs this")
    tensors = problem(tokens, count=130, per_token=3, width=512, inner=256)
    tensors[1][0] = torch.tensor([129, 0, 65])
    compare(tensors)


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (1, lambda chosen: chosen + 5, IndexError, "out of"),
        (1, lambda chosen: chosen[:2], RuntimeError, "a row of choices"),
        (0, lambda hidden: hidden[:, :5], RuntimeError, "tokens of size 32"),
        (3, lambda gate_up: gate_up.half(), RuntimeError, "one floating dtype"),
        (4, lambda down: down.cpu(), RuntimeError, "same device"),
    ],
)
def test_bad_arguments_are_named(position, change, error, message):
    tensors = moved(problem(3), DEVICE)
    tensors[position] = change(tensors[position])
    with pytest.raises(error, match=message):
        by_op(*tensors).cpu()
    compare(problem(3))


def as_two_matmuls(hidden, chosen, weights, gate_up, down):
    gate, up = torch.ops.torchwick.enter_experts(hidden, chosen, gate_up).chunk(2, 1)
    return torch.ops.torchwick.leave_experts(torch.nn.functional.silu(gate) * up, chosen, weights, down)


@pytest.mark.parametrize(
    ("tokens", "count", "width", "inner", "compiled"),
    [(10, 12, 32, 24, True), (1, 3, 7, 1, False), (300, 3, 20, 9, False), (8200, 2, 8, 4, False)],
)
def test_experts_learn_without_a_readback(kernels, tokens, count, width, inner, compiled):
    def gradients(function, tensors):
        inputs = [tensor.requires_grad_() for tensor in tensors if tensor.is_floating_point()]
        return torch.autograd.grad(function(*tensors).square().sum() / tokens, inputs)

    tensors = problem(tokens, count, width=width, inner=inner)
    function = torch.compile(as_two_matmuls, backend="webgpu", fullgraph=True) if compiled else as_two_matmuls
    actual = gradients(function, moved(tensors, DEVICE))
    assert stat("readbacks") == 0
    assert_same(actual, gradients(by_loop, tensors), 1e-4)
    with pytest.raises(RuntimeError, match="takes frozen weights"):
        gradients(by_op, moved(tensors, DEVICE))


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("way", ["eager", "compiled", "compiled on the cpu"])
@pytest.mark.slow_except("eager-*", "compiled-qwen3", "compiled on the cpu-mixtral")
def test_logits_match_and_routing_stays_on_the_device(name, way):
    reference = mixture(name)
    device = "cpu" if "cpu" in way else DEVICE
    model = copy.deepcopy(reference).to(device)
    model = model if way == "eager" else torch.compile(model, backend="webgpu", fullgraph=True)
    for call in range(2):
        tokens = torch.randint(1, 211, (2, 7))
        given = tokens.to(device)
        torch.webgpu.reset_stats()
        logits = model(given).logits
        assert stat("dispatches") > 0
        assert stat("readbacks") == (device == "cpu")
        assert call == 0 or stat("shaders_compiled") == stat("plans_compiled") == 0
        assert_same(logits, reference(tokens).logits, 1e-4)


def test_other_back_ends_keep_transformers_experts():
    graphs = []
    model = mixture("qwen3")
    with torch.no_grad():
        logits = torch.compile(model, backend=lambda graph, _: graphs.append(graph.code) or graph)(PROMPT).logits
        assert_same(logits, model(PROMPT).logits)
    assert graphs
    assert "torchwick" not in "".join(graphs)


def generate(model, prompt, count=10):
    prompt = prompt.to(model.device)
    return model.generate(prompt, attention_mask=(prompt != 0).long(), max_new_tokens=count).tolist()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("tokens", [3, 45])
def test_other_experts_run_as_two_matmuls(tokens):
    reference = tiny_model("GptOss", num_local_experts=4, num_experts_per_tok=2).model.layers[0].mlp
    for bias in (reference.experts.gate_up_proj_bias, reference.experts.down_proj_bias):
        bias.data.normal_()
    model = torchwick.optimize(tiny_model("GptOss", num_local_experts=4, num_experts_per_tok=2)).model.layers[0].mlp
    model.load_state_dict(reference.state_dict())
    hidden = torch.randn(1, tokens, 64)
    with torch.no_grad():
        output = model(hidden.to(DEVICE))[0]
        assert stat("readbacks") == 0 < stat("dispatches")
    assert_same(output, reference(hidden)[0], 1e-4)
    torch.webgpu.reset_stats()
    for each in (reference, model):
        each(hidden.to(each.router.weight.device))[0].sum().backward()
    assert stat("readbacks") == 0
    assert_same([each.grad for each in model.parameters()], [each.grad for each in reference.parameters()], 1e-4)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.slow_except("1-*", "2-qwen3")
def test_the_fast_path_gives_the_cpus_tokens(gpu_kernels, name, rows):
    reference = mixture(name)
    model = torchwick.optimize(copy.deepcopy(reference))
    if name == "qwen3":
        native.forget_shaders()
    assert generate(model, PROMPT[-rows:]) == generate(reference, PROMPT[-rows:])
    torch.webgpu.reset_stats()
    longer = torch.randint(1, 211, (rows, 70))
    assert generate(model, longer) == generate(reference, longer)
    assert 0 < stat("dispatches") < 800
    assert stat("shaders_compiled") == 0


@pytest.mark.parametrize("tokens", [1, 9])
def test_tied_scores_choose_the_first_experts(kernels, tokens):
    block = mixture("qwen3").model.layers[0].mlp.requires_grad_(False)
    block.gate.weight.zero_()
    hidden = torch.randn(1, tokens, 64)
    first_three = torch.arange(3).expand(1, tokens, 3), torch.full((1, tokens, 3), 1 / 3)
    expected = by_loop(hidden, *first_three, block.experts.gate_up_proj, block.experts.down_proj)
    assert_same(torch.compile(block.to(DEVICE), backend="webgpu", fullgraph=True)(hidden.to(DEVICE)), expected)


@pytest.mark.parametrize(
    ("name", "quantize"), [("qwen3", None), ("qwen3", "q4_0"), ("mixtral", None), ("granite", None)]
)
@pytest.mark.slow_except("qwen3-q4_0", "mixtral-*")
def test_a_sparse_layer_decodes_in_at_most_eight_dispatches(gpu_kernels, name, quantize):
    if not fuses_whole_layers():
        pytest.skip("needs more than 8 bindings")

    def dispatches(layers, count):
        model = torchwick.optimize(mixture(name, torch.bfloat16, num_hidden_layers=layers), quantize=quantize)
        torch.webgpu.reset_stats()
        generate(model, PROMPT[1:], count)
        return stat("dispatches")

    a_step = [dispatches(layers, 3) - dispatches(layers, 2) for layers in (2, 3)]
    assert 0 < a_step[1] - a_step[0] <= 8


@pytest.mark.parametrize(("tokens", "block_type"), [(1, None), (150, None), (40, "Q4_0")])
def test_frozen_experts_pass_gradients_back_without_a_readback(kernels, tokens, block_type):
    def gradients(function, tensors):
        inputs = [tensors[0].requires_grad_(), tensors[2].requires_grad_()]
        return torch.autograd.grad(function(*tensors).square().sum(), inputs)

    tensors = moved(list(problem(tokens, inner=32 if block_type else 7)), DEVICE)
    tensors[3:] = (quantized.quantize(each, block_type) if block_type else each for each in tensors[3:])
    expected = gradients(by_loop, moved(tensors, "cpu"))
    torch.webgpu.reset_stats()
    actual = gradients(by_op, tensors)
    assert stat("readbacks") == 0
    assert_same(actual, expected, 1e-4)
