"""`optimize` on models that do not generate."""

import copy
import io
import weakref

import pytest
import torch
import torchwick
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torchwick import _compiler
from torchwick._extension import native

from tests.support.helpers import DEVICE, assert_same, run_python, sample, stat, tiny_model
from tests.support.host_memory import in_host


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def stack(depth=3):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(depth)), nn.Linear(32, 8))


def dispatches_of(model, x):
    before = stat("dispatches")
    with torch.no_grad():
        model(x.to(DEVICE))
    return stat("dispatches") - before


def test_equal_blocks_are_compiled_once_and_any_size_twice():
    model, reference = torchwick.optimize(stack(12)), stack(12)
    counters.clear()
    with torch.no_grad():
        for length in (5, 5, 9, 30):
            assert_same(model((x := sample(2, length, 32)).to(DEVICE)), reference(x), 1e-4)
    assert counters["stats"]["unique_graphs"] == 2
    assert dispatches_of(model, x) < dispatches_of(reference.to(DEVICE), x)


def test_stages_of_other_widths_keep_fixed_sizes(monkeypatch):
    def stages():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(n, n), nn.Linear(n, 2 * n)) for n in (4, 8, 16)))

    traced, compile_graph = [], _compiler._compile_for_device
    monkeypatch.setattr(_compiler, "_compile_for_device", lambda *x, **k: traced.extend(x[1]) or compile_graph(*x, **k))
    with torch.no_grad():
        assert_same(torchwick.optimize(stages())((x := sample(3, 4)).to(DEVICE)), stages()(x))
    assert len(traced) == 15 and all(isinstance(each, torch.Tensor) for each in traced)


def test_a_model_without_blocks_is_compiled_whole():
    x = sample(4, 32)
    assert dispatches_of(torchwick.optimize(Block()), x) < dispatches_of(Block().to(DEVICE), x)
    assert_same(torchwick.optimize(nn.ReLU())(x.to(DEVICE)), x.relu())


def test_torchs_own_layers_are_compiled_also_inside_a_compiled_function_and_a_deleted_model_is_freed():
    def layers():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(2)))

    model, x = torchwick.optimize(layers()), sample(4, 32)
    assert dispatches_of(model, x) < dispatches_of(layers().to(DEVICE), x)
    assert_same(torch.compile(model, backend="webgpu", fullgraph=True)(x.to(DEVICE)), layers()(x))
    for each in (layers, lambda: tiny_model("Llama")):
        weight = weakref.ref(list(torchwick.optimize(each()).parameters())[-1])
        assert weight() is None


def test_gradients_pass_through_quantised_weights_in_host_memory():
    model, reference, x = torchwick.optimize(stack(), quantize="q4_0", max_memory=6000), stack(), sample(3, 32)
    assert [native.block_format(each.weight) for each in (model[0].up, model[-1])] == ["Q4_0", "Q8_0"]
    assert in_host(model)
    reference.load_state_dict({name: each.cpu() for name, each in model.state_dict().items()})
    for each, inputs in ((model, x.to(DEVICE)), (reference, x)):
        each(inputs).sin().sum().backward()
    assert_same(model[0].norm.weight.grad, reference[0].norm.weight.grad, 1e-4)


def test_later_hooks_run_and_copies_keep_to_their_own_weights():
    model, x, seen = torchwick.optimize(stack()), sample(3, 32).to(DEVICE), []
    with torch.no_grad():
        before, twin, file = model(x), copy.deepcopy(model), io.BytesIO()
        torch.save(model, file)
        with model[1].up.register_forward_hook(lambda module, inputs, output: seen.append(output)):
            model(x)
        assert len(seen) == 1
        model[0].up.weight.zero_()
        for each in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
            assert_same(each(x), before.cpu(), 1e-4)
        count = stat("dispatches")
        model.cpu()(x.cpu())
    assert stat("dispatches") == count


def test_an_encoder_gives_its_hidden_states_when_asked_later():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    reference, tokens = (
        transformers.BertModel(transformers.BertConfig(vocab_size=99, **sizes)).eval(),
        torch.randint(99, (2, 7)),
    )
    model = torchwick.optimize(copy.deepcopy(reference))
    with torch.no_grad():
        assert_same(model(tokens.to(DEVICE)).pooler_output, reference(tokens).pooler_output)
        states = (each(tokens.to(each.device), output_hidden_states=True).hidden_states for each in (model, reference))
        assert_same(*states)


def test_what_it_cannot_take_is_refused():
    with pytest.raises(TypeError, match="Module or a diffusers pipeline, not a str"):
        torchwick.optimize("gpt2")
    with pytest.raises(TypeError, match="cache_dtype takes a transformers causal LM"):
        torchwick.optimize(stack(), cache_dtype="q8_0")


def test_it_needs_no_transformers():
    result = run_python("""
        import sys, torch, torchwick
        sys.modules["transformers"] = None
        print(torchwick.optimize(torch.nn.Linear(32, 2), quantize="q8_0").weight.device)
    """)
    assert result.stdout.strip() == "webgpu:0", result.stderr
