"""Layers that are compiled for training, against the CPU's eager ones."""

import copy
import gc
import logging

import pytest
import torch
import torchwick
from torch._dynamo.utils import counters
from torchwick._training import fitting

from tests.support.families import text_model
from tests.support.helpers import DEVICE, assert_same, stat, tiny_model

peft = pytest.importorskip("peft")
TOKENS = torch.randint(200, (2, 45), generator=torch.Generator().manual_seed(0))
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(autouse=True)
def nothing_runs_eagerly_by_error(caplog):
    torch._dynamo.reset()
    counters.clear()
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    yield
    logger.removeHandler(caplog.handler)
    assert not [each.message for each in caplog.get_records("call") if "WON'T CONVERT" in each.message]


def with_lora(model, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


def loss(model, tokens=TOKENS, **options):
    return model(tokens := tokens.to(model.device), labels=tokens, use_cache=False, **options).loss


def gradients(model):
    return [each.grad for each in model.parameters() if each.requires_grad]


@pytest.mark.parametrize(
    ("name", "stacks"),
    [("qwen3.5-moe", EXPERTS), ("gpt-oss", EXPERTS), ("gemma-3", None), ("qwen3.5", None), ("qwen3.5-moe", None)],
    ids=["experts", "gpt-oss", "gemma", "hybrid", "frozen-experts"],
)
@pytest.mark.slow_except("experts")
def test_gradients_equal_the_cpus(name, stacks):
    modules = ["q_proj", "o_proj", "out_proj"]
    reference = with_lora(text_model(name), target_modules=modules, target_parameters=stacks)
    model = torchwick.optimize(copy.deepcopy(reference))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    total = loss(model)
    torch.webgpu.reset_stats()
    total.backward()
    assert stat("readbacks") == 0 < stat("dispatches")
    loss(reference).backward()
    assert_same(gradients(model), gradients(reference), 5e-4)
    assert 0 < counters["stats"]["unique_graphs"] <= 3
    assert not counters["graph_break"]


def test_one_graph_serves_all_layers_and_lengths_and_drops_what_eager_layers_drop():
    model = torchwick.optimize(tiny_model("Qwen3", num_hidden_layers=3), quantize="q4_0")
    model = with_lora(model, target_modules=["v_proj", "up_proj"], lora_dropout=0.3)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.enable_input_require_grads()

    def step():
        torch.manual_seed(1)
        model.zero_grad()
        torch.webgpu.reset_stats()
        (loss(model) + loss(model, TOKENS[:, :37])).backward()
        return stat("dispatches"), [*gradients(model), torch.rand(3, device=DEVICE)]

    dispatches, compiled = step()
    assert counters["stats"]["unique_graphs"] == 1
    calls = []
    for layer in model.get_decoder().layers:
        layer.mlp.register_forward_hook(lambda *_: calls.append(1))
    eager_dispatches, eager = step()
    assert len(calls) >= 6
    assert dispatches < 0.75 * eager_dispatches
    assert_same(compiled, [each.cpu() for each in eager], 1e-4)


def test_checkpoints_in_host_memory_leave_the_device_and_give_the_same_gradients():
    reference = with_lora(tiny_model("Qwen3", num_hidden_layers=3), target_modules=["v_proj", "up_proj"])
    loss(reference).backward()
    model = torchwick.optimize(copy.deepcopy(reference))
    held = []
    for offloads in (False, True):
        model.zero_grad()
        fitting.set_checkpointing(model.get_base_model(), True, offloads)
        gc.collect()
        before = torch.webgpu.memory_allocated()
        total = loss(model)
        held.append(torch.webgpu.memory_allocated() - before)
        total.backward()
        del total
        assert_same(gradients(model), gradients(reference), 2e-4)
    # The first layer's input stays, since its gradient is asked for.
    assert held[0] - held[1] >= 2 * 4 * TOKENS.numel() * model.config.hidden_size
    assert counters["stats"]["unique_graphs"] == 1


def test_an_adapter_on_quantised_experts_expands_none_of_them_and_generates_fast():
    settings = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    model = torchwick.optimize(tiny_model("Qwen3Moe", **settings), quantize="q8_0")
    reference = with_lora(copy.deepcopy(model).cpu(), target_modules=[], target_parameters=EXPERTS).eval()
    model = with_lora(model, target_modules=[], target_parameters=EXPERTS).eval()
    model.load_state_dict({name: x for name, x in reference.state_dict().items() if "lora_" in name}, strict=False)
    torch.webgpu.reset_peak_memory_stats()
    before = torch.webgpu.memory_allocated()
    with torch.no_grad():
        assert_same(loss(model, TOKENS[:1, :5]), loss(reference, TOKENS[:1, :5]), 1e-4)
    assert torch.webgpu.max_memory_allocated() - before < 4 * 32 * 128 * 64
    options = {"max_new_tokens": 4, "do_sample": False}
    ours, theirs = (each.generate(TOKENS[:1, :5].to(each.device), **options) for each in (model, reference))
    assert ours.tolist() == theirs.tolist()
    with model.disable_adapter(), reference.disable_adapter():
        assert_same(loss(model), loss(reference), 1e-4)


class Branching(torch.nn.Module):
    def forward(self, x):
        return x.relu() if x.sum() > 0 else x.tanh()


def test_a_layer_that_cannot_be_compiled_whole_trains_eagerly():
    reference = tiny_model("Llama").train()
    for layer in reference.model.layers:
        layer.mlp.act_fn = Branching()
    model = torchwick.optimize(copy.deepcopy(reference))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    with pytest.warns(UserWarning, match="LlamaDecoderLayer trains eagerly"):
        loss(model).backward()
    loss(reference).backward()
    assert_same(gradients(model), gradients(reference), 2e-4)
