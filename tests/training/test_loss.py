"""The output layer and the loss, fused."""

import copy

import pytest
import torch
import torchwick
from torchwick._training.logits import DeferredLogits

from tests.support.families import text_model
from tests.support.helpers import DEVICE, assert_same, sample, tiny_model

VOCABULARY = 8192
TOKENS = torch.randint(VOCABULARY, (2, 70), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(TOKENS % 3 == 0, -100)


def both(name="llama", **settings):
    settings["vocab_size"] = VOCABULARY
    reference = tiny_model("Llama", **settings) if name == "llama" else text_model(name, **settings)
    return torchwick.optimize(copy.deepcopy(reference)), reference


def run(model, **options):
    return model(input_ids=TOKENS.to(model.device), labels=LABELS.to(model.device), **options)


def assert_same_gradients(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad, 2e-4)


@pytest.mark.parametrize(
    ("name", "settings", "options"),
    [
        ("llama", {"tie_word_embeddings": True}, {}),
        ("gemma-3", {"final_logit_softcapping": 2.0}, {"num_items_in_batch": 7}),
        ("qwen3.5-moe", {}, {}),
        ("gpt-oss", {}, {}),
    ],
)
@pytest.mark.slow_except("llama-*", "gemma-*")
def test_the_loss_and_all_gradients_equal_the_cpus(name, settings, options):
    models = both(name, **settings)
    outputs = [run(each, **options) for each in models]
    for each in outputs:
        (3 * each.loss).backward()
    assert outputs[0].logits._recipe.notes.keys() == {"version", "was_fused"}
    assert_same(outputs[0].loss, outputs[1].loss, 1e-4)
    assert_same_gradients(*models)


def test_a_lora_step_over_a_quantised_output_layer_never_holds_the_logits():
    peft = pytest.importorskip("peft")
    model = torchwick.optimize(
        tiny_model("Llama", torch.bfloat16, vocab_size=4 * VOCABULARY, intermediate_size=64), quantize="q4_0"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    for _ in range(2):
        torch.webgpu.reset_peak_memory_stats()
        before = torch.webgpu.memory_allocated()
        with torch.autocast(DEVICE, torch.bfloat16):
            output = run(model)
        output.loss.backward()
    assert torch.webgpu.max_memory_allocated() - before < 1.5 * TOKENS.numel() * 4 * VOCABULARY
    expected = torch.nn.functional.cross_entropy(output.logits.cpu().float()[:, :-1].mT, LABELS[:, 1:])
    assert_same(output.loss, expected, 1e-3)


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x / 2)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def test_the_logits_can_be_read_changed_and_differentiated():
    models, logits = both(), []
    for model in models:
        output = run(model)
        penalty = Halved.apply(output.logits).square().mean() + output.logits.mul_(2)[:, -1].logsumexp(-1).sum()
        (output.loss + penalty).backward()
        logits.append(output.logits.detach())
    assert_same(*logits, 1e-4)
    assert_same_gradients(*models)


def test_logits_that_are_read_after_a_step_are_those_from_before_it():
    model, reference = both()
    output = run(model)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), 1.0, fused=True).step()
    assert_same(torch.tensor(output.logits.tolist()), run(reference).logits.detach(), 1e-4)
    with pytest.raises(RuntimeError, match="no gradient for its logits"):
        output.logits.retain_grad()


def test_only_a_call_with_labels_defers_its_logits_and_a_bad_label_is_an_error():
    model, reference = both()
    with torch.no_grad():
        assert type(model(TOKENS.to(DEVICE)).logits) is torch.Tensor
        output = run(model)
        assert type(output.logits) is DeferredLogits
        assert_same(output.loss, run(reference).loss, 1e-4)
    with torch.inference_mode():
        assert_same(run(model).logits, run(reference).logits, 1e-4)
    with pytest.raises(IndexError):
        model(TOKENS.to(DEVICE), labels=TOKENS.to(DEVICE) + VOCABULARY).loss.item()


def test_a_compiled_model_keeps_its_own_loss():
    model, reference = both()
    assert_same(
        run(torch.compile(model, backend="webgpu", fullgraph=True), use_cache=False).loss, run(reference).loss, 1e-4
    )


@pytest.mark.parametrize(("temperature", "cap", "learns"), [(1.0, None, False), (0.7, 2.0, False), (1.0, None, True)])
def test_trls_token_scores_equal_its_own_and_hold_few_logits(temperature, cap, learns):
    function = pytest.importorskip("trl.kernels").ChunkedLogProbFunction
    hidden, weight, shares = sample(140, 64), sample(VOCABULARY, 64) / 4, sample(140)
    targets = torch.cat([(hidden[:70] @ weight.T).argmax(1), TOKENS[0]])

    def scores(device):
        inputs = hidden.to(device).detach().requires_grad_(), weight.to(device).detach().requires_grad_(learns)
        options = temperature, 32768, cap, 1.0, ("log_probs", "entropy", "is_top1")
        before = torch.webgpu.memory_allocated()
        torch.webgpu.reset_peak_memory_stats()
        found = [each for each in function.apply(*inputs, None, targets.to(device), *options) if each is not None]
        assert learns or cap or torch.webgpu.max_memory_allocated() - before < 3 * 140 * VOCABULARY
        gradients = (torch.autograd.grad(x, inputs[0], shares.to(device), retain_graph=True)[0] for x in found[:2])
        return [*(each.detach() for each in found), *gradients]

    assert_same(scores(DEVICE), scores("cpu"), 2e-4)
