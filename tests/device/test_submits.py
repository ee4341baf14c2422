"""Submissions are short, and one that fails or never ends is an error."""

import copy
import sys

import pytest
import torch
import torchwick
from torchwick._extension import native

from tests.support.attention import attend, heads
from tests.support.children import passes
from tests.support.helpers import DEVICE, assert_same, moved, sample, stat, tiny_model, traced

SECONDS_A_SUBMIT = 0.1


@pytest.fixture
def submits_at():
    """Runs a function on a device that pretends to do so many operations a second. Returns its result and submits."""

    def run(speed, function):
        native.pretend_speed(speed)
        torch.webgpu.synchronize()
        torch.webgpu.reset_stats()
        return moved(function(), "cpu"), stat("submits")

    yield run
    native.pretend_speed(0)


@pytest.mark.parametrize(
    ("function", "make_inputs", "operations"),
    [
        (torch.mm, lambda: (sample(512, 256), sample(256, 512)), 2 * 512 * 256 * 512),
        (torch.mv, lambda: (sample(8192, 256), sample(256)), 2 * 8192 * 256),
        (attend, lambda: heads(200, 200), 4 * 2 * 6 * 200 * 200 * 16),
        (torch.exp, lambda: (sample(2**20),), 2**20),
    ],
    ids=["product", "mat-vec", "attention", "map"],
)
def test_one_long_dispatch_runs_in_parts_with_the_same_bits(kernels, submits_at, function, make_inputs, operations):
    inputs = make_inputs()
    on_device = moved(inputs, DEVICE)
    function(*on_device)
    whole, few = submits_at(1e15, lambda: function(*on_device))
    parts, many = submits_at(operations / 10 / SECONDS_A_SUBMIT, lambda: function(*on_device))
    assert few <= 2 and many >= 10
    assert torch.equal(whole, parts)
    assert_same(parts, function(*inputs), 1e-4)


def test_a_prompt_is_paced(submits_at):
    model, prompt = tiny_model("Qwen3"), torch.randint(1, 211, (1, 300))
    options = {"max_new_tokens": 2, "do_sample": False}
    expected = model.generate(prompt, **options)
    operations = 2 * 300 * sum(weight.numel() for weight in model.model.layers.parameters())
    torchwick.optimize(model).generate(prompt.to(DEVICE), **options)
    _, few = submits_at(1e15, lambda: model.generate(prompt.to(DEVICE), **options))
    tokens, many = submits_at(operations / 30 / SECONDS_A_SUBMIT, lambda: model.generate(prompt.to(DEVICE), **options))
    assert few < 30 <= many
    assert_same(tokens, expected)


def test_a_plan_for_any_cache_is_paced_by_the_one_that_it_gets(submits_at):
    query, pages = torch.randn(1, 2, 64, 32, device=DEVICE), torch.zeros(1, 2, 1, dtype=torch.int32, device=DEVICE)
    bounds = torch.tensor([0, 5], dtype=torch.int32, device=DEVICE)
    small, large = (torch.ones(slots, 32, device=DEVICE) for slots in (128, 128 * 100))

    def attend(cache):
        query.copy_(native.attend_paged(query, cache, cache, pages, 2**14, *bounds, native.Scoring(1)))

    run, speed = traced(attend, small), 10 * (4 * 64 * 128 * 32) / SECONDS_A_SUBMIT
    _, few = submits_at(speed, lambda: run(small) or query)
    _, many = submits_at(speed, lambda: run(large) or query)
    assert few <= 2 and many >= 10


def test_training_is_paced(submits_at):
    def gradients(model, x):
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    model, x = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3))), sample(256, 256)
    operations = 8 * 2 * 256**3
    there = copy.deepcopy(model).to(DEVICE), x.to(DEVICE)
    actual, submits = submits_at(operations / 20 / SECONDS_A_SUBMIT, lambda: gradients(*there))
    assert submits >= 20
    assert_same(actual, gradients(model, x))


@pytest.mark.parametrize("wait", ["x.cpu()", "torch.webgpu.synchronize()"])
@pytest.mark.parametrize("later_work", [0, 600])
@pytest.mark.slow_except("0-x.cpu()", "600-*synchronize()")
def test_a_submit_that_dies_quietly_is_no_success(wait, later_work):
    passes(f"""
        import pytest, torch, torchwick
        x = torch.ones(9, device="webgpu")
        x.cpu()
        torchwick._extension.native.fail_next_submit()
        with pytest.raises(RuntimeError, match="did not finish a batch"):
            for _ in range(1 + {later_work}):
                x += 1
            {wait}
        with pytest.raises(RuntimeError, match="was lost"):
            x.cpu()
    """)


def test_a_submit_that_dies_stops_generation():
    passes("""
        import pytest, torch, torchwick, transformers
        config = transformers.LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
                                          num_attention_heads=2, eos_token_id=None)
        model, seen = torchwick.optimize(transformers.LlamaForCausalLM(config).eval()), []
        class Streamer:
            def put(self, tokens):
                seen.append(tokens)
                if len(seen) == 4:
                    torchwick._extension.native.fail_next_submit()
            def end(self): ...
        with pytest.raises(RuntimeError, match="did not finish a batch"):
            model.generate(torch.tensor([[1, 2]], device="webgpu"), max_new_tokens=40, streamer=Streamer())
        assert len(seen) < 8
    """)


def test_a_submit_that_never_ends_times_out():
    code = """
        import pytest, torch, torchwick
        x = torch.arange(9.0).to("webgpu")
        torchwick._extension.native.hang_next_submit()
        with pytest.raises(RuntimeError, match="no work for 2 seconds.*TORCHWICK_TIMEOUT"):
            x.cpu()
    """
    passes(code, TORCHWICK_TIMEOUT="2")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a signal from a timer")
@pytest.mark.parametrize("wait", ["x.cpu()", "x[0].item()", "torch.webgpu.synchronize()", "x.nonzero()"])
@pytest.mark.slow_except("x.cpu()", "*synchronize()")
def test_ctrl_c_ends_a_wait(wait):
    passes(f"""
        import os, pytest, signal, torch, torchwick
        x = torch.ones(9, device="webgpu")
        {wait}
        x += 1
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        torchwick._extension.native.hang_next_submit()
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        with pytest.raises(KeyboardInterrupt):
            {wait}
        os._exit(0)
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a signal from a timer")
def test_the_device_works_after_ctrl_c():
    passes("""
        import pytest, signal, torch, torchwick
        x = torch.eye(256 if torch.webgpu.get_device_properties().kind == "software" else 8192, device="webgpu")
        (x @ x).cpu()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for tenths in range(1, 4):
            signal.setitimer(signal.ITIMER_REAL, tenths / 10)
            with pytest.raises(KeyboardInterrupt):
                while True:
                    (x @ x @ x @ x @ x @ x @ x @ x @ x)[0, 0].item()
            assert (x @ x).sum().item() == len(x)
    """)
