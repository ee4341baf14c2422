"""`use_mtp`, against transformers' own MTP layer on the CPU."""

import pytest
import torch
import torchwick
import transformers
from torchwick._extension import native
from torchwick._hf import drafts
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.checkpoints_on_disk import saved, saved_as_gguf
from tests.support.drafts import counts, expected_counts, fixed_rounds  # noqa: F401 - a fixture.
from tests.support.families import vision_model
from tests.support.generation import PROMPT, generate
from tests.support.head_drafts import THREE_DRAFTS, compare
from tests.support.helpers import small_sizes, stat, tiny_model
from tests.support.mtp_heads import (
    add_to_checkpoint,
    add_to_gguf,
    checkpoint_tensors,
    drafts_after,
    head_for,
    predictable,
    with_head,
)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    reference, head = with_head("qwen3.5", vocab_size=258)
    return (
        reference,
        head,
        add_to_checkpoint(saved(tmp_path_factory.mktemp("qwen"), reference), checkpoint_tensors(head)),
    )


def test_a_checkpoints_head_drafts_as_on_the_cpu_and_stays_out_of_the_model(qwen):
    reference, head, folder = qwen
    for model in (torchwick.load(folder), torchwick.optimize(type(reference).from_pretrained(folder))):
        compare(model, reference, head)
        assert model.state_dict().keys() == reference.state_dict().keys()


@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize(
    ("name", "source"), [("qwen3.5-moe", "gguf"), ("qwen3.5-moe", "fused"), ("qwen3-next", "split")]
)
@pytest.mark.slow_except("qwen3.5-moe-*")
def test_heads_with_experts_in_each_layout(name, source, tmp_path):
    reference, head = with_head(name, vocab_size=258)
    if source == "gguf":
        path = saved_as_gguf(tmp_path / "a.gguf", reference, adjust=lambda writer: add_to_gguf(writer, reference, head))
    else:
        path = add_to_checkpoint(saved(tmp_path, reference), checkpoint_tensors(head, splits_experts=source == "split"))
    compare(torchwick.load(path), reference, head)


def test_the_head_of_a_model_with_a_tower(tmp_path):
    reference = predictable(vision_model("qwen3.5"))
    head = head_for(reference)
    add_to_checkpoint(saved(tmp_path, reference), checkpoint_tensors(head))
    compare(torchwick.load(tmp_path, vision=True), reference, head)


def test_a_head_that_is_stored_as_one_more_layer(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_mtp_layers": 1}
    reference = predictable(tiny_model("Glm4Moe", **experts))
    head, layer = head_for(reference), "model.layers.2"
    names = {name: f"{layer}.{name}" for name in ("enorm", "hnorm", "eh_proj")}
    names |= {"mtp_block": layer, "post_norm": f"{layer}.shared_head.norm"}
    add_to_checkpoint(saved(tmp_path, reference), checkpoint_tensors(head, names, splits_experts=True))
    compare(torchwick.load(tmp_path), reference, head)


def test_a_head_keeps_up_with_a_long_text_and_over_the_turns_of_a_chat(qwen, monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=16, few_keys=64)
    reference, head, folder = qwen
    model, cache = torchwick.load(folder), {CACHE_ARGUMENT: transformers.DynamicCache(config=reference.config)}
    text = compare(model, reference, head, torch.randint(1, 256, (1, 90)), **cache)
    compare(model, reference, head, torch.cat([text, PROMPT], dim=1), **cache)


def test_a_head_drafts_for_each_row_of_a_batch(qwen):
    reference, head, folder = qwen
    prompts = torch.randint(1, 256, (3, 9), generator=torch.Generator().manual_seed(0))
    texts = generate(reference, prompts, attention_mask=None, max_new_tokens=15)
    model = torchwick.load(folder)
    torch.webgpu.reset_stats()
    assert generate(model, prompts, max_new_tokens=15, **THREE_DRAFTS).tolist() == texts.tolist()
    by_row = [expected_counts(text[None], lambda *given: drafts_after(reference, head, *given), 9) for text in texts]
    assert counts() == tuple(map(sum, zip(*by_row, strict=True)))


def test_a_quantised_model_gets_a_quantised_head(qwen):
    model = torchwick.load(qwen[2], quantize="q8_0")
    expected = generate(model, max_new_tokens=30).tolist()
    assert generate(model, max_new_tokens=30, **THREE_DRAFTS).tolist() == expected
    assert native.block_format(drafts.head_of(model).joiner.eh_proj.weight) == "Q8_0"
    assert stat("drafts_accepted") > 0


def test_a_missing_or_damaged_head_is_an_error_that_spoils_nothing(qwen, tmp_path):
    reference, head, _ = qwen
    unnamed = torchwick.optimize(tiny_model("Qwen2"))
    for model in (unnamed, torchwick.load(saved_as_gguf(tmp_path / "a.gguf", reference))):
        with pytest.raises(ValueError, match=r"needs an MTP head, and .* has none"):
            generate(model, use_mtp=True)
    tensors = checkpoint_tensors(head)
    lacking = {name: values for name, values in tensors.items() if name != "mtp.norm.weight"}
    for damaged, reason in [(lacking, "lacks"), (tensors | {"mtp.fc.weight": torch.ones(3)}, "has shape")]:
        model = torchwick.load(add_to_checkpoint(saved(tmp_path / reason[:3], reference), damaged))
        with pytest.raises(OSError, match=reason):
            generate(model, **THREE_DRAFTS)
    assert generate(model).tolist() == generate(reference).tolist()
