"""A recording fixes Python's state, so the fast path must see every change to it."""

import copy
import types

import numpy as np
import pytest
import torch
import torchwick
from torch import nn
from torchwick._hf import recordings
from transformers.models.qwen2 import modeling_qwen2

from tests.support.generation import compare, generate, pair
from tests.support.helpers import stat

STRENGTH = 1.0


@pytest.fixture
def models():
    return pair("Qwen2", num_hidden_layers=1)


class Scaled(nn.Module):
    def __init__(self, inner, strength):
        super().__init__()
        self.inner, self.strength = inner, strength

    def forward(self, x):
        return self.inner(x) * self.strength(self)


def wrap_mlp(models, strength):
    for model in models:
        model.model.layers[0].mlp = Scaled(model.model.layers[0].mlp, strength)


def test_an_unchanged_model_is_not_recorded_again(models):
    compare(models)
    copy.deepcopy(models[0])
    models[1].generation_config.temperature = 0.5
    compare(models)
    assert stat("plans_compiled") == 0


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.tensor(1.0), lambda value: value.data.fill_(2)),
        (lambda: np.ones(3), lambda value: value.fill(2)),
        (lambda: types.SimpleNamespace(inner=types.SimpleNamespace(x=1)), lambda value: setattr(value.inner, "x", 2)),
        (lambda: {"a": 1}, lambda value: value.update(b=value.pop("a"))),
        (lambda: {"a"}, lambda value: value.add("b")),
        (lambda: [[[[[[[[[[1]]]]]]]]]], lambda value: value[0][0][0][0][0][0][0][0][0].append(2)),
        (lambda: type("Settings", (), {"x": 1})(), lambda value: setattr(type(value), "x", 2)),
    ],
)
def test_the_guard_sees_inside_attributes(models, make, change):
    model = models[1]
    model.model.norm.setting = make()
    before = recordings.recordings_of(model)
    assert recordings.recordings_of(model) is before
    change(model.model.norm.setting)
    assert recordings.recordings_of(model) is not before


def test_a_cpu_scalar_that_changes(models):
    models[0].model.layers[0].input_layernorm.variance_epsilon = epsilon = torch.tensor(1e-6)
    models[1].model.layers[0].input_layernorm.variance_epsilon = epsilon
    before = compare(models)
    epsilon.fill_(5)
    assert not compare(models).equal(before)


def test_code_that_reads_a_global_is_recorded_for_each_call(models, monkeypatch):
    wrap_mlp(models, lambda _: STRENGTH)
    before = compare(models)
    monkeypatch.setitem(globals(), "STRENGTH", -3.0)
    assert not compare(models).equal(before)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [(modeling_qwen2.Qwen2MLP, "forward", lambda _, x: -3 * x), (modeling_qwen2, "rotate_half", lambda x: 9 * x)],
)
def test_a_swapped_method_or_function(models, monkeypatch, owner, name, replacement):
    before = compare(models)
    monkeypatch.setattr(owner, name, replacement)
    assert not compare(models).equal(before)


def count_calls(module):
    module.calls = getattr(module, "calls", 0) + 1
    return (-2.0) ** (module.calls % 3)


def test_a_model_that_changes_in_every_step_takes_the_slow_loop(models):
    wrap_mlp(models, count_calls)
    with pytest.warns(torchwick.SlowLoopWarning, match="Python state"):
        assert generate(models[1]).tolist() == generate(models[0]).tolist()


def test_a_global_hook_holds_for_as_long_as_it_is_registered(models):
    before = compare(models)

    def negate(module, _, output):
        return -3 * output if isinstance(module, modeling_qwen2.Qwen2MLP) else None

    with nn.modules.module.register_module_forward_hook(negate), pytest.warns(torchwick.SlowLoopWarning, match="hooks"):
        assert generate(models[1]).tolist() == generate(models[0]).tolist()
    assert compare(models).equal(before)
