"""The fast generate() on models with an indexer, a latent, n-grams or a decay for each channel, against the CPU."""

import copy
import random
from unittest import mock

import peft
import pytest
import torch
import torchwick
import transformers
from torchwick._decoding import kv_cache
from torchwick._extension import native
from torchwick._hf.drafts import always_the_most
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.checkpoints_on_disk import saved
from tests.support.drafts import counts, expected_counts
from tests.support.families import IMAGE, IMAGE_END, IMAGE_START, image_inputs
from tests.support.generation import Collector, generate
from tests.support.helpers import DEVICE, assert_same, moved, small_sizes, stat
from tests.support.mtp_heads import add_to_checkpoint, predictable
from tests.support.sparse_models import (
    END,
    MODELS,
    NEWER,
    flash_next_with_head,
    flash_next_with_tower,
    pair,
    sparse_model,
)

pytestmark = NEWER


@pytest.fixture(autouse=True)
def small_edges(monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=16, few_keys=64)


def text(rows=1, length=29):
    """It has the token at which n-grams start anew."""
    tokens = torch.randint(1, 206, (rows, length), generator=torch.Generator().manual_seed(length))
    tokens[:, length // 2] = END
    return tokens


def mask_of(prompt, paddings):
    return (torch.arange(prompt.shape[1]) >= torch.tensor(paddings)[:, None]).long()


def caches_for(models):
    return [transformers.DynamicCache(config=each.config) for each in models]


def compare(models, prompt, paddings=(0,), caches=(None, None), ours=None, tolerance=5e-4, **options):
    """Logits show a wrong choice of keys that tokens may hide. A slow loop or a CPU fallback would be an error."""
    torch.webgpu.reset_stats()
    options |= {"attention_mask": mask_of(prompt, paddings), "return_dict_in_generate": True, "output_logits": True}
    with always_the_most():
        expected, actual = (
            generate(model, prompt, **moved(options, model.device), **own or {}, **{CACHE_ARGUMENT: cache})
            for model, cache, own in zip(models, caches, (None, ours), strict=True)
        )
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same(actual.logits, expected.logits, tolerance)
    assert stat("dispatches") > 0
    return expected.sequences


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow_except("flash-next", "glm-5", "kimi-linear")
def test_padded_batches_in_chunks_and_over_kept_turns(name):
    models, prompt, paddings = pair(name), text(2), (0, 11)
    caches = caches_for(models)
    for _ in range(2):
        prompt = torch.cat([compare(models, prompt, paddings, caches, max_new_tokens=18), text(2, 6)], dim=1)
    # transformers' own loop can go on from it too.
    logits = [
        each(prompt[:, -7:].to(each.device), mask_of(prompt, paddings).to(each.device), **{CACHE_ARGUMENT: c}).logits
        for each, c in zip(models, caches, strict=True)
    ]
    assert_same(logits[1], logits[0], 1e-3)


def test_attention_takes_only_the_chosen_groups_and_the_tail():
    with mock.patch.object(native, "attend_paged", wraps=native.attend_paged) as attend:
        compare(pair("flash-next"), text(2), (0, 11))
    assert {(call.args[3].shape[2], call.args[4]) for call in attend.call_args_list} == {(3, 4)}


@pytest.mark.slow
def test_a_text_within_the_budget_is_not_scored():
    def cost_of_a_step(budget):
        model, costs = pair("flash-next", indexer_budget=budget)[1], []
        for count in (2, 3):
            torch.webgpu.reset_stats()
            generate(model, text(2), max_new_tokens=count)
            costs.append(stat("dispatches"))
        return costs[1] - costs[0]

    assert 0 < cost_of_a_step(64) < cost_of_a_step(8) - 5


@pytest.mark.parametrize("name", ["flash-next", "deepseek-v3.2", "kimi-linear"])
@pytest.mark.slow_except("flash-next")
def test_neither_wrong_drafts_nor_a_step_past_the_end_leave_a_trace(name):
    models = pair(name)
    caches, prompt = caches_for(models), torch.randperm(211, generator=torch.Generator().manual_seed(0))[None, :105]
    for ours in ({"prompt_lookup_num_tokens": 3}, None, None):
        end = generate(models[0], prompt, attention_mask=None)[0, -3].item()
        reply = compare(models, prompt, caches=caches, ours=ours, eos_token_id=end)
        assert bool(stat("drafts_checked")) == bool(ours)
        prompt = torch.cat([reply, text(length=3)], dim=1)


@pytest.mark.slow
def test_an_interrupted_call_and_another_models_leave_the_cache_as_it_was():
    models = pair("flash-next")
    caches = caches_for(models)
    prompt = compare(models, text(2), (0, 11), caches)
    kept = {"attention_mask": mask_of(prompt, (0, 11)).to(DEVICE), CACHE_ARGUMENT: caches[1]}
    with pytest.raises(ZeroDivisionError):
        generate(models[1], prompt, streamer=Collector(lambda count: 1 / (count < prompt.numel() + 6)), **kept)
    with pytest.raises(ValueError, match="another model"):
        generate(pair("flash-next", indexer_compress_ratio=2)[1], prompt, **kept)
    compare(models, prompt, (0, 11), caches)


@pytest.mark.slow
def test_pictures():
    reference = flash_next_with_tower()
    models, prompt = (reference, torchwick.optimize(copy.deepcopy(reference))), text(2)
    prompt[:, 17:23] = torch.tensor([IMAGE_START, *[IMAGE] * 4, IMAGE_END])
    compare(models, prompt, (0, 11), **image_inputs("qwen", prompt))
    compare(models, text(2), (0, 11))


@torch.no_grad()
def drafts_after(model, head, tokens, count):
    decoder, streams = model.get_decoder(), []
    mixers = decoder.hyper_connection_mixer, head.hyper_connection_mixer
    hooks = [each.register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0][:, -1:])) for each in mixers[1:]]
    hooks.append(mixers[0].register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0])))
    decoder(tokens[:, :-1])
    tokens = tokens[:, 1:]
    for _ in range(count):
        embeddings, slots = decoder.embed_tokens(tokens), torch.arange(tokens.shape[1] + 1)[None]
        rope = decoder.rotary_emb(embeddings, slots[None, :, :-1])
        last = head(embeddings, torch.cat(streams, dim=1), rope, slots, None, None)[:, -1:]
        tokens = torch.cat([tokens, model.lm_head(last).argmax(-1)], dim=1)
    for hook in hooks:
        hook.remove()
    return tokens[0, -count:].tolist()


@pytest.mark.parametrize("budget", [64, 8])
@pytest.mark.slow_except("64")
def test_a_head_reads_all_residual_streams(budget, tmp_path):
    reference, head, tensors = flash_next_with_head(indexer_budget=budget)
    model, prompt = torchwick.load(add_to_checkpoint(saved(tmp_path, reference), tensors)), text(length=7)
    ours = {"use_mtp": True, "num_assistant_tokens": 3}
    reply = compare((reference, model), prompt, ours=ours, max_new_tokens=30)
    assert 0 < stat("drafts_accepted") < stat("drafts_checked")
    if budget > reply.shape[1]:
        assert counts() == expected_counts(reply, lambda *given: drafts_after(reference, head, *given), 7)


@pytest.mark.slow
def test_an_assistant_with_an_indexer():
    reference = predictable(sparse_model("flash-next"))
    model, assistant = (torchwick.optimize(copy.deepcopy(reference)) for _ in range(2))
    compare((reference, model), text(), ours={"assistant_model": assistant, "num_assistant_tokens": 3})
    assert 0 < stat("drafts_accepted") == stat("drafts_checked")


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.2"])
@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.slow_except("False-deepseek-v3")
def test_a_latent_is_all_that_is_cached_and_long_chunks_expand_it(name, has_adapter, monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=128, few_keys=64)
    reference = sparse_model(name)
    if has_adapter:
        settings = peft.LoraConfig(r=4, target_modules=["kv_b_proj"], init_lora_weights=False)
        reference = peft.get_peft_model(reference, settings).eval()
    models = reference, torchwick.optimize(copy.deepcopy(reference))
    caches = caches_for(models)
    compare(models, text(2, 110), (0, 70), caches, max_new_tokens=3)
    expected, actual = ([(each.keys[:, :, 70:], each.values[:, :, 70:]) for each in c.layers] for c in caches)
    assert_same(actual, expected, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flash-next", "deepseek-v3", "deepseek-v3.2"])
def test_a_cache_that_exceeds_a_binding(name, monkeypatch):
    monkeypatch.setattr(kv_cache, "_largest_binding", lambda _: 64 * 2 * 32 * 4)
    compare(pair(name), text(2, 58), (0, 11))
    compare(pair(name), text(2, 70), (0, 11))


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_16_bits_quantised_weights_and_an_8_bit_cache(name):
    sizes = {"head_dim": 32} if name == "flash-next" else {"head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
    # Rounding may change which keys and experts are chosen, so here all are.
    sizes |= {"indexer_budget": 60, "num_experts_per_tok": 4} if name == "flash-next" else {"index_topk": 60}
    sizes |= {"index_head_dim": 32} if name in ("deepseek-v3.2", "glm-5") else {}
    model = torchwick.optimize(sparse_model(name, torch.bfloat16, **sizes), quantize="q8_0", cache_dtype="q8_0")
    exact = sparse_model(name, **sizes)
    exact.load_state_dict({key: value.cpu() for key, value in model.state_dict().items()})
    result = generate(model, text(), return_dict_in_generate=True, output_logits=True, attention_mask=None)
    expected = exact(result.sequences.cpu()[:, :-1]).logits[0, 28:]
    assert (torch.cat(result.logits).cpu() - expected).abs().max() < 0.1 * expected.abs().max()


@pytest.mark.slow
def test_an_indexer_that_pools_an_odd_number_of_keys_is_declined():
    reference, model = pair("flash-next", indexer_compress_ratio=3, indexer_budget=9)
    with pytest.warns(torchwick.SlowLoopWarning, match="pools 3 keys"):
        assert generate(model, max_new_tokens=2).tolist() == generate(reference, max_new_tokens=2).tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", MODELS)
def test_random_batches_whose_rows_end_early(name, seed, monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=128, few_keys=64)
    chance, models = random.Random(f"{name} {seed}"), pair(name)
    prompt = text(3, chance.choice([1, 9, 58, 63, 120]))
    paddings = [0, *(chance.randrange(prompt.shape[1]) for _ in range(2))]
    options = {"max_new_tokens": 40, "eos_token_id": chance.sample(range(1, 211), 8)}
    drafts = {"prompt_lookup_num_tokens": 2} if seed == 0 else {}
    expected = generate(models[0], prompt, attention_mask=mask_of(prompt, paddings), **options)
    with always_the_most():
        actual = generate(models[1], prompt, attention_mask=mask_of(prompt, paddings).to(DEVICE), **options, **drafts)
    assert actual.tolist() == expected.tolist()
