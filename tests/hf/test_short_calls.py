"""An optimized encoder runs a short text that comes again as one plan."""

import copy
import gc

import pytest
import torch
import torchwick
import transformers

from tests.support.helpers import DEVICE, assert_same, moved

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def models(name="BertModel"):
    kind = getattr(transformers, name)
    reference = kind(kind.config_class(**SIZES, vocab_size=50, pad_token_id=0, initializer_range=0.2)).eval()
    return torchwick.optimize(copy.deepcopy(reference)), reference


def text(length=9, padding=0):
    mask = (torch.arange(length) < length - padding).long()
    return {"input_ids": torch.randint(1, 50, (1, length)), "attention_mask": mask[None]}


def compare(model, reference, inputs):
    actual, expected = model(**moved(inputs, DEVICE)), reference(**inputs)
    assert type(actual) is type(expected)
    assert_same(actual.to_tuple(), expected.to_tuple(), 1e-4)
    return actual


def runs_python(model, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr(torch, "embedding", lambda *x, original=torch.embedding: calls.append(1) or original(*x))
        model(**moved(text(), DEVICE))
    return bool(calls)


@pytest.mark.parametrize("name", ["BertModel", "ModernBertForSequenceClassification", "MPNetModel", "DebertaV2Model"])
@pytest.mark.slow_except("BertModel")
def test_a_repeated_shape_runs_no_python_and_follows_its_inputs(name, monkeypatch):
    model, reference = models(name)
    kept = [compare(model, reference, text(padding=padding))[0] for padding in (0, 0, 3, 0)]
    assert not torch.equal(kept[2], kept[3])
    assert not runs_python(model, monkeypatch)
    compare(model, reference, text(12))


def test_changes_to_the_model_count_and_its_weights_can_be_freed(monkeypatch):
    gc.collect()
    before = torch.webgpu.memory_allocated()
    model, reference = models()
    for _ in range(2):
        compare(model, reference, text())
    for each in (model, reference):
        each.pooler.dense.weight.mul_(2)
    compare(model, reference, text())
    for each in (model, reference):
        each.embeddings.LayerNorm.eps = 0.5
    for _ in range(2):
        compare(model, reference, text())
    assert not runs_python(model, monkeypatch)

    seen = []
    model.pooler.register_forward_hook(lambda *_: seen.append(1))
    for _ in range(3):
        compare(model, reference, text())
    assert len(seen) == 3
    model.cpu()
    assert torch.webgpu.memory_allocated() == before


def test_gradients_still_work():
    model, _ = models()
    for _ in range(2):
        model(**moved(text(), DEVICE))
    with torch.enable_grad():
        assert model(**moved(text(), DEVICE)).pooler_output.requires_grad
