import os
import subprocess
import sys
import textwrap

import torch
import transformers
from torch.utils._pytree import tree_map_only

DEVICE = "webgpu"
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
FAMILIES = ["Qwen2", "Qwen3", "Llama"]


def moved(values, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), values)


def assert_same(actual, expected, tolerance=None):
    """Integers and bools compare exactly; floats within their dtype's tolerance."""
    if not isinstance(expected, torch.Tensor):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
        return
    allowed = TOLERANCES.get(expected.dtype, 0) if tolerance is None or not expected.is_floating_point() else tolerance
    torch.testing.assert_close(actual.cpu(), expected, rtol=allowed, atol=allowed, equal_nan=True)


def check(function, *inputs, tolerance=None, compiled=False):
    """Compares `function` on the device with the CPU, and proves that kernels ran. Returns the dispatch count."""
    expected = function(*moved(inputs, "cpu"))
    on_device = moved(inputs, DEVICE)
    if compiled:
        function = torch.compile(function, backend="webgpu", fullgraph=True)
    before = stat("dispatches")
    actual = function(*on_device)
    dispatches = stat("dispatches") - before
    assert dispatches > 0
    assert_same(actual, expected, tolerance)
    return dispatches


def with_gradients(function):
    def run(*inputs):
        output = function(*(each.requires_grad_() for each in inputs))
        slopes = torch.arange(output.numel()).cos().view(output.shape).to(output)
        return output.detach(), *torch.autograd.grad(output, inputs, slopes)

    return run


def traced(function, *arguments, **options):
    """Compiles what `function` does as generation would. Returns what runs it, on these tensors or on others."""
    from torchwick._extension import native

    instance = native.Instance(native.Module({}), torch.device(DEVICE))

    def bind(tensors):
        for number, tensor in enumerate(tensors):
            instance.bind(str(number), tensor, may_grow=True)

    bind(arguments)
    instance.trace("plan", lambda _: function(*arguments), **options)
    return lambda *others: bind(others) or instance.run("plan")


def small_sizes(monkeypatch, **settings):
    """Has short texts fill chunks and caches. `settings` are those of a session's Config."""
    monkeypatch.setattr("torchwick._decoding.contiguous.SETTINGS", settings)
    monkeypatch.setattr("torchwick._decoding.generation._SLOTS_AHEAD", 0)


def prefilled_counts(monkeypatch):
    """Gets the count of tokens that each later turn of a chat prefills."""
    from torchwick._extension import core

    counts, reply = [], core.Conversation.reply

    def count(conversation, request, *others):
        counts.append(len(request.text) - conversation.go_back(request.text, core.NO_LIMIT))
        reply(conversation, request, *others)

    monkeypatch.setattr(core.Conversation, "reply", count)
    return counts


def fuses_whole_layers():
    """Attention with its norms, rotation and cache write binds more buffers than the specification's 8."""
    return torch.webgpu.get_device_properties().max_storage_buffers > 8


def stat(name):
    return torch.webgpu.stats()[name]


def sample(*shape, dtype=torch.float32):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    if dtype == torch.bool:
        return torch.randn(shape) > 0
    return torch.randint(0 if dtype == torch.uint8 else -50, 50, shape, dtype=dtype)


def tiny_config(family, **overrides):
    sizes = {
        "vocab_size": 211,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "initializer_range": 0.1,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return getattr(transformers, f"{family}Config")(**(sizes | overrides))


def tiny_model(family, dtype=torch.float32, **overrides):
    """A random causal LM whose norms and biases all matter."""
    config = tiny_config(family, **overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def run_python(code, *arguments, timeout=180, **environment):
    """Runs code in a new process, which has not imported torchwick."""
    inherited = {name: value for name, value in os.environ.items() if name != "TORCHWICK_STRICT"}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, env=inherited | environment, capture_output=True, text=True, timeout=timeout)
