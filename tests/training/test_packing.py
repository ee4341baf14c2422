"""Packed sequences in hybrid models, against the same sequences one at a time on the CPU."""

import copy

import pytest
import torch
import transformers
from torchwick._training.fitting import set_checkpointing

from tests.support.families import text_model
from tests.support.helpers import DEVICE, assert_same, moved

TEXTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14, 15, 16]]
MARKS = {"positions": {}, "seq_idx": {"return_seq_idx": True}, "boundaries": {"return_flash_attn_kwargs": True}}


@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("name", ["qwen3.5", "lfm2", "qwen3-next"])
@pytest.mark.slow_except("qwen3.5-*", "lfm2-positions")
def test_logits_and_gradients_are_those_of_each_sequence_alone(name, marks):
    reference = text_model(name)
    model = copy.deepcopy(reference).to(DEVICE).train()
    set_checkpointing(model, checkpoints=True, offloads=False)
    batch = transformers.DataCollatorWithFlattening(**MARKS[marks])([{"input_ids": each} for each in TEXTS])
    del batch["labels"]
    actual = model(**moved(batch, DEVICE), use_cache=False).logits
    expected = torch.cat([reference(torch.tensor([each]), use_cache=False).logits for each in TEXTS], 1)
    assert_same(actual, expected, 1e-4)
    for each in (actual, expected):
        each.sin().mean().backward()
    assert_same(*([weight.grad for weight in each.parameters()] for each in (model, reference)), 1e-4)


def test_mamba_layers_start_again_where_keywords_say():
    reference = text_model("granite-4")
    sequences = torch.tensor([[number for number, text in enumerate(TEXTS) for _ in text]])
    mixer, states = reference.model.layers[0].mamba, torch.randn(1, sequences.shape[1], reference.config.hidden_size)
    expected = torch.cat([mixer(each) for each in states.split([len(each) for each in TEXTS], 1)], 1)
    assert_same(mixer.to(DEVICE)(states.to(DEVICE), seq_idx=sequences.to(DEVICE)), expected, 1e-4)
