import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import torchwick
import transformers
from torch import nn, optim
from torchwick._weights import quantized

from tests.support.generation import assert_near_the_best, generate
from tests.support.helpers import DEVICE, assert_same, check, moved, sample, stat, tiny_model


def small_network():
    return nn.Sequential(nn.Embedding(20, 12), nn.LayerNorm(12), nn.Linear(12, 16), nn.GELU(), nn.Linear(16, 20))


def loss_of(network, ids):
    return F.cross_entropy(network(ids), (ids * 3) % 20, ignore_index=6, label_smoothing=0.1)


@pytest.mark.parametrize(
    "make_optimizer",
    [
        functools.partial(optim.SGD, momentum=0.9, foreach=False),
        functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, foreach=True),
        functools.partial(optim.SGD, momentum=0.9, dampening=0.2, maximize=True, fused=True),
        functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1, fused=True),
        functools.partial(optim.AdamW, foreach=False),
        functools.partial(optim.AdamW, foreach=True),
        functools.partial(optim.AdamW, fused=True),
        functools.partial(optim.Adam, fused=True, amsgrad=True, maximize=True, weight_decay=0.1),
    ],
)
def test_optimizers_with_clipping(make_optimizer):
    original = small_network()

    def train(ids):
        network = copy.deepcopy(original).to(ids.device)
        optimizer = make_optimizer(network.parameters(), lr=0.01)
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(network, ids).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            optimizer.step()
        return [each.detach() for each in network.parameters()]

    check(train, torch.randint(20, (50,)), tolerance=1e-4)


def test_parameters_of_one_size_share_an_optimizers_dispatches():
    def step(*tensors):
        parameters = [nn.Parameter(each.clone()) for each in tensors]
        optimizer = optim.AdamW(parameters, fused=True)
        for _ in range(2):
            for parameter, tensor in zip(parameters, tensors, strict=True):
                parameter.grad = tensor.sin()
            torch.webgpu.reset_stats()
            optimizer.step()
        counts.append(torch.webgpu.stats()["dispatches"])
        return [each.detach() for each in parameters]

    counts, tensors = [], [sample(*shape) for shape in 15 * [(4, 9), (9, 4), (5,)]]
    assert_same(step(*(each.to(DEVICE) for each in tensors)), step(*tensors))
    assert (
        0 < counts[0] < len(tensors) * (1.5 if torch.webgpu.get_device_properties().max_storage_buffers < 28 else 0.6)
    )


def test_small_norms_are_taken_together():
    tensors = [sample(*shape) for shape in 7 * [(4, 9), (9, 4), (5,)]] + [sample(9, 4).T, sample(0)]
    there = [each.to(DEVICE) for each in tensors]
    torch.webgpu.reset_stats()
    norms = torch._foreach_norm(there)
    assert 0 < torch.webgpu.stats()["dispatches"] < len(tensors) / 2
    assert_same(list(norms), list(torch._foreach_norm(tensors)))
    check(lambda *x: torch._foreach_norm([x[0][:, ::2], *x], 1), *tensors[:3])


def test_ops_on_lists_take_repeats_and_integers_and_tell_autograd():
    def change(x, whole):
        x, whole = x.clone(), whole.clone()
        torch._foreach_add_([x, x, x[0]], 2)
        torch._foreach_add_([whole, x], 1)
        torch._foreach_mul_([x, x.T], torch.tensor(3.0, device=x.device))
        return x, whole, torch.tensor(x._version > 3)

    check(change, sample(3, 4), torch.arange(4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_lowers_matmuls_and_keeps_sums_wide(dtype, compiled):
    def compute(x, weight):
        with torch.autocast(DEVICE, dtype):
            product = F.linear(x, weight)
            return product, product.softmax(-1), product.sum(dtype=dtype), product.exp(), torch.atan2(product, x)

    x, weight = sample(4, 8), sample(8, 8) / 4
    results = (torch.compile(compute, backend="webgpu") if compiled else compute)(*moved([x, weight], DEVICE))
    assert [each.dtype for each in results] == [dtype, torch.float32, dtype, torch.float32, torch.float32]
    assert_same(results[0], F.linear(x.to(dtype), weight.to(dtype)))


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_steps_that_overflow_and_then_grows(fused):
    original = small_network()

    def train(ids):
        network = copy.deepcopy(original).to(ids.device)
        optimizer = optim.AdamW(network.parameters(), fused=fused)
        scaler, scales = torch.amp.GradScaler(ids.device.type, 1024.0, growth_interval=2), []
        for factor in (1, torch.inf, 1, 1):
            optimizer.zero_grad()
            scaler.scale(loss_of(network, ids) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [1024, 512, 512, 1024]
        return [each.detach() for each in network.parameters()]

    check(train, torch.randint(20, (50,)), tolerance=1e-4)


def test_the_backward_pass_of_a_model_is_compiled():
    model, ids = tiny_model("Qwen3", num_hidden_layers=1), torch.randint(211, (2, 9))
    expected = torch.autograd.grad(model(ids, labels=ids).loss, list(model.parameters()))
    model, ids, dispatches = model.to(DEVICE), ids.to(DEVICE), []
    for forward in (model, torch.compile(model, backend="webgpu", fullgraph=True)):
        loss = forward(ids, labels=ids, use_cache=False).loss
        torch.webgpu.reset_stats()
        assert_same(torch.autograd.grad(loss, list(model.parameters())), expected, 1e-4)
        dispatches.append(stat("dispatches"))
    assert 0 < dispatches[1] < 0.7 * dispatches[0]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.slow_except("True")
def test_the_backward_pass_of_attention_never_holds_all_scores(causal):
    heads, length = 2, 2100

    def gradients(*inputs):
        mask = None if causal else torch.arange(length, device=inputs[0].device).view(1, -1) % 5 > 0
        inputs = [each.requires_grad_() for each in inputs]
        output = F.scaled_dot_product_attention(*inputs, mask, is_causal=causal, enable_gqa=True)
        return torch.autograd.grad(output.square().sum(), inputs)

    inputs = sample(1, heads, length, 4), sample(1, 1, length, 4), sample(1, 1, length, 4)
    # On a GPU, the first run also takes memory to time tiles.
    check(gradients, *inputs, tolerance=2e-4)
    torch.webgpu.reset_peak_memory_stats()
    before = torch.webgpu.memory_allocated()
    gradients(*(each.detach().to(DEVICE) for each in inputs))
    assert torch.webgpu.max_memory_allocated() - before < 4 * heads * length**2


def fine_tune(model, folder, steps, **options):
    torchwick.enable_trainer()
    torch.manual_seed(1)
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 211, (4, 12))]
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=2, learning_rate=5e-3, logging_steps=1, **options
    )
    trainer = transformers.Trainer(tuned, arguments, train_dataset=examples)
    trainer.train()
    return tuned, torch.tensor([line["loss"] for line in trainer.state.log_history[:-1]])


@pytest.mark.parametrize(("quantize", "steps"), [(None, 20), ("q4_0", 5)])
def test_lora_under_trainer_follows_the_cpu(tmp_path, quantize, steps):
    model = torchwick.optimize(tiny_model("Qwen2", intermediate_size=96), quantize=quantize)
    base = tiny_model("Qwen2", intermediate_size=96)
    base.load_state_dict(moved(model.state_dict(), "cpu"))

    torch.webgpu.reset_stats()
    _, expected = fine_tune(copy.deepcopy(base), tmp_path / "cpu", steps, use_cpu=True)
    assert stat("dispatches") == 0
    tuned, losses = fine_tune(model, tmp_path, steps)
    assert stat("dispatches") > 100 * steps
    assert stat("cpu_fallbacks") == 0
    torch.testing.assert_close(losses, expected, atol=1e-3, rtol=0)
    assert losses[-2:].mean() < losses[:2].mean()

    ids = torch.randint(211, (1, 7))
    saved = peft.PeftModel.from_pretrained(base, tmp_path / f"checkpoint-{steps}", torch_device="cpu")
    with torch.no_grad():
        assert_same(tuned(ids.to(DEVICE)).logits, saved(ids).logits, 1e-3)
        assert tuned.generate(ids.to(DEVICE), max_new_tokens=4).cpu().equal(saved.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_trainer_in_mixed_precision(tmp_path, precision):
    _, expected = fine_tune(tiny_model("Qwen2", num_hidden_layers=1), tmp_path, 3, use_cpu=True)
    _, losses = fine_tune(tiny_model("Qwen2", num_hidden_layers=1), tmp_path, 3, **{precision: True})
    assert stat("dispatches") > 0
    assert 0 < (losses - expected).abs().max() < 0.05


@pytest.mark.parametrize("way", ["eager", "compiled"])
def test_autocast_keeps_no_expanded_copy_of_quantised_weights(way):
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(3))).requires_grad_(False)
    reference, inputs = copy.deepcopy(layers), torch.randn(2, 256, requires_grad=True)
    for ours, theirs in zip(layers.to(DEVICE), reference, strict=True):
        ours.weight.data = quantized.quantize(ours.weight.data, "Q4_0")
        theirs.weight.data = ours.weight.cpu()
    reference(inputs).sum().backward()

    forward = torch.compile(layers, backend="webgpu") if way == "compiled" else layers
    on_device, before = inputs.detach().to(DEVICE).requires_grad_(), torch.webgpu.memory_allocated()
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs = forward(on_device)
    assert outputs.dtype == torch.bfloat16
    assert torch.webgpu.memory_allocated() - before < 256 * 256
    outputs.sum().backward()
    assert_same(on_device.grad, inputs.grad, 0.02)


def test_the_fast_path_reads_quantised_weights_under_autocast():
    model = torchwick.optimize(tiny_model("Llama", num_hidden_layers=1, intermediate_size=128), quantize="q8_0")
    with torch.autocast(DEVICE, torch.bfloat16):
        tokens = generate(model).cpu()
    assert_near_the_best(tokens, model.cpu())
