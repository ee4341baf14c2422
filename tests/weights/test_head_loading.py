"""Where an MTP head's weights go, and in what form."""

import gc

import pytest
import torch
import torchwick
from torchwick._extension import native
from torchwick._hf import drafts

from tests.support.checkpoints_on_disk import saved, saved_as_gguf
from tests.support.head_drafts import compare
from tests.support.host_memory import in_host
from tests.support.mtp_heads import add_to_checkpoint, add_to_gguf, checkpoint_tensors, with_head
from tests.support.packed import as_fp8, repacked


@pytest.mark.parametrize("source", ["split", pytest.param("gguf", marks=pytest.mark.slow)])
def test_a_head_gets_what_its_model_leaves_of_max_memory(source, tmp_path):
    reference, head = with_head("qwen3.5-moe", vocab_size=258)
    if source == "gguf":
        path = saved_as_gguf(tmp_path / "a.gguf", reference, adjust=lambda writer: add_to_gguf(writer, reference, head))
    else:
        path = add_to_checkpoint(saved(tmp_path, reference), checkpoint_tensors(head, splits_experts=True))
    # Earlier models would otherwise be freed while this one is measured.
    gc.collect()
    start = torch.webgpu.memory_allocated()
    whole = torchwick.load(path)
    assert not in_host(drafts.head_of(whole))
    most = torch.webgpu.memory_allocated() - start - 2**14

    start = torch.webgpu.memory_allocated()
    model = torchwick.load(path, max_memory=most)
    assert not in_host(model)
    assert "model.layers.0.mlp.experts.gate_up_proj" in in_host(drafts.head_of(model))
    assert torch.webgpu.memory_allocated() - start <= most
    with drafts.always_the_most():
        compare(model, reference, head)


@pytest.mark.slow
def test_a_quantised_checkpoints_head_keeps_its_blocks(tmp_path):
    reference, head = with_head("qwen3.5-moe", vocab_size=258)
    tensors = checkpoint_tensors(head, splits_experts=True)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= {name.removesuffix("weight") + end: each for end, each in as_fp8(32)(tensors[name]).items()}
    folder = repacked(tmp_path, reference, {"quant_method": "fp8", "weight_block_size": [32, 32]}, as_fp8(32))
    ours = drafts.head_of(torchwick.load(add_to_checkpoint(folder, tensors))).model.layers[0].mlp.experts.gate_up_proj
    assert native.block_format(ours) == "FP8/32"
    # E4M3 has three bits of mantissa.
    torch.testing.assert_close(ours.cpu(), head.mtp_block.mlp.experts.gate_up_proj, rtol=1 / 15, atol=1e-4)
