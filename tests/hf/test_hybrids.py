"""The fast generate() on models with other state than plain keys, against transformers' own on the CPU."""

import copy
from unittest import mock

import peft
import pytest
import torch
import torchwick
import transformers
from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.plans import Plans
from torchwick._decoding.state import Name, State
from torchwick._extension import native
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.families import TEXT, text_model
from tests.support.generation import PADDED, PROMPT, Collector, assert_near_the_best, generate
from tests.support.helpers import DEVICE, assert_same, fuses_whole_layers, small_sizes, stat, tiny_model
from tests.support.hybrids import assert_same_state, compare, pair, states_of

RECURRENT = ["qwen3.5", "granite-4", "lfm2"]


@pytest.fixture
def short_chunks(monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=8)


@pytest.mark.usefixtures("gpu_kernels", "short_chunks")
@pytest.mark.parametrize("name", TEXT)
def test_greedy_tokens_equal_the_cpus_in_padded_batches_and_across_chunks(name):
    models = pair(name)
    compare(models, PADDED)
    long = torch.randint(1, 211, (3, 21))
    long[0, :10], long[2, :1] = 0, 0
    compare(models, long, max_new_tokens=5)


@pytest.mark.parametrize("name", [*RECURRENT, "gemma-4"])
def test_a_kept_cache_holds_no_step_past_the_end_and_serves_the_next_turn(name):
    models = pair(name)
    end = compare(models)[0, 3].item()
    caches, prompt = [transformers.DynamicCache(config=models[0].config) for _ in models], PROMPT
    for _ in range(2):
        expected, actual = (
            generate(each, prompt, eos_token_id=end, **{CACHE_ARGUMENT: cache})
            for each, cache in zip(models, caches, strict=True)
        )
        assert actual.tolist() == expected.tolist()
        assert_same_state(caches[1], caches[0])
        prompt = torch.cat([expected, PROMPT[:, :3]], dim=1)
    # transformers' own loop can go on from it too.
    logits = [
        each(PROMPT.to(each.device), **{CACHE_ARGUMENT: c}).logits for each, c in zip(models, caches, strict=True)
    ]
    assert_same(logits[1], logits[0], 1e-3)


def test_a_pickled_hybrid_generates(tmp_path):
    reference, model = pair("qwen3.5")
    torch.save(model, tmp_path / "model.pt")
    compare((reference, torch.load(tmp_path / "model.pt", weights_only=False)))


def test_a_prompt_whose_last_chunk_is_one_end_token_is_answered(monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=8)
    prompt, options = torch.arange(1, 10)[None], {"eos_token_id": 9, "return_dict_in_generate": True}
    expected, actual = (generate(each, prompt, **options) for each in pair("qwen3.5"))
    assert actual.sequences.tolist() == expected.sequences.tolist()


def test_rows_that_end_early_go_on_reading_padding_as_in_transformers():
    models, twins = pair("qwen3.5"), torch.tensor([[8, 3, 77, 21, 200, 6, 54], [8, 3, 77, 21, 200, 6, 31]])
    free = compare(models, twins)
    options = {"eos_token_id": [free[0, 1].item(), free[1, 5].item()], "return_dict_in_generate": True}
    expected, actual = (generate(each, twins, **options) for each in models)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same_state(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])


def test_a_stop_that_the_host_decides_leaves_no_step_in_the_cache():
    models = pair("qwen3.5")
    expected, actual = (generate(each, max_time=0.0, return_dict_in_generate=True) for each in models)
    assert actual.sequences.shape == (1, PROMPT.shape[1] + 1)
    assert_same_state(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])


def test_an_interrupted_call_leaves_the_cache_as_it_was():
    model = pair("qwen3.5")[1]
    first = generate(model, return_dict_in_generate=True)
    cache = first[CACHE_ARGUMENT]
    before = [each.cpu() for each in states_of(cache)]
    with pytest.raises(ZeroDivisionError):
        streamer = Collector(lambda count: 1 / (count < first.sequences.shape[1] + 3))
        generate(model, first.sequences, streamer=streamer, **{CACHE_ARGUMENT: cache})
    assert_same(states_of(cache), before, 0)


@pytest.mark.parametrize("other", ["lfm2", "gemma-3", "qwen3.5"])
def test_a_cache_from_another_model_is_refused_and_left_whole(other):
    models, stranger = pair("qwen3.5"), torchwick.optimize(text_model(other, num_key_value_heads=1))
    first = generate(stranger, max_new_tokens=2, return_dict_in_generate=True)
    with pytest.raises(ValueError, match="another model"):
        generate(models[1], first.sequences, **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]})
    assert generate(stranger, first.sequences, max_new_tokens=2, **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]}).equal(
        generate(stranger, max_new_tokens=4)
    )


@pytest.mark.usefixtures("kernels", "short_chunks")
def test_a_window_holds_only_its_latest_tokens_round_a_ring():
    models, prompt = pair("gpt-oss", sliding_window=40), torch.randint(1, 211, (2, 150))
    prompt[0, :70] = 0
    options = {"max_new_tokens": 50, "return_dict_in_generate": True}
    expected, actual = (generate(each, prompt, **options) for each in models)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same(states_of(actual[CACHE_ARGUMENT])[:2], states_of(expected[CACHE_ARGUMENT])[:2], 2e-4)
    again = torch.cat([expected.sequences, prompt[:, -9:]], dim=1)
    mask = torch.cat([prompt != 0, torch.ones(2, 59)], dim=1).long()
    tokens = [
        generate(each, again, attention_mask=mask.to(each.device), **{CACHE_ARGUMENT: result[CACHE_ARGUMENT]}).tolist()
        for each, result in zip(models, (expected, actual), strict=True)
    ]
    assert tokens[1] == tokens[0]


def test_a_windows_memory_does_not_grow_with_the_text():
    model, peaks = pair("gemma-3", layer_types=["sliding_attention"] * 2)[1], []
    for length in (1024, 1024, 2048):
        torch.webgpu.reset_peak_memory_stats()
        generate(model, torch.randint(1, 211, (1, length)), max_new_tokens=1)
        peaks.append(torch.webgpu.max_memory_allocated())
    all_keys = 2 * 2 * 2 * 16 * 4 * 1024
    assert peaks[2] - peaks[1] < all_keys / 4


@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.skipif(not fuses_whole_layers(), reason="needs more than 8 bindings")
@pytest.mark.parametrize(("name", "most"), [("qwen3.5", 7), ("qwen3.5-moe", 10), ("qwen3-next", 10)])
def test_the_dispatches_of_a_delta_rule_layer(name, most):
    def cost_of_a_step(layers):
        kinds = ["linear_attention"] * layers + ["full_attention"]
        model = torchwick.optimize(text_model(name, torch.bfloat16, num_hidden_layers=len(kinds), layer_types=kinds))
        costs = []
        for count in (2, 3):
            torch.webgpu.reset_stats()
            generate(model, max_new_tokens=count, eos_token_id=300)
            costs.append(stat("dispatches"))
        return costs[1] - costs[0]

    assert 0 < cost_of_a_step(2) - cost_of_a_step(1) <= most


@torch.no_grad()
def prompt_without_close_routing(exact):
    """Rounding may decide a near tie between two experts, and either choice is right. So the text must have none."""
    prompts = torch.randint(1, 211, (128, PROMPT.shape[1]), generator=torch.Generator().manual_seed(0))
    texts = generate(exact, prompts)[:, :-1]
    scores = torch.stack(exact(texts, output_router_logits=True).router_logits).unflatten(1, texts.shape)
    best = scores.topk(exact.config.num_experts_per_tok + 1).values
    return prompts[(best[..., -2] - best[..., -1]).amin((0, 2)).argmax()][None]


@pytest.mark.parametrize("name", ["qwen3.5", "gpt-oss", "granite-4"])
def test_16_bit_and_quantised_models_choose_a_token_that_f32_rates_near_the_best(name):
    model = torchwick.optimize(text_model(name, torch.bfloat16), quantize="q8_0")
    assert all(native.block_format(each) for key, each in model.named_parameters() if key.endswith("gate_up_proj"))
    exact = text_model(name)
    exact.load_state_dict({key: value.float().cpu() for key, value in model.state_dict().items()})
    prompt = prompt_without_close_routing(exact) if name == "gpt-oss" else PROMPT
    assert_near_the_best(generate(model, prompt).cpu(), exact)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_lora_gradients_equal_the_cpus(name):
    settings = peft.LoraConfig(r=4, target_modules=["in_proj_qkv", "in_proj_a", "in_proj_b", "out_proj", "q_proj"])
    settings.init_lora_weights = False
    reference = peft.get_peft_model(text_model(name), settings).train()
    model, gradients = copy.deepcopy(reference).to(DEVICE), []
    for each in (reference, model):
        tokens = PADDED.to(each.device)
        each(
            input_ids=tokens, attention_mask=(tokens != 0).long(), labels=tokens.masked_fill(tokens == 0, -100)
        ).loss.backward()
        gradients.append([parameter.grad for parameter in each.parameters() if parameter.requires_grad])
    assert_same(gradients[1], gradients[0], 1e-3)


@pytest.mark.parametrize("first_length", [3, 9])
def test_phi_reads_its_text_again_at_the_long_ropes_threshold_with_a_kept_cache_too(first_length):
    models = pair("phi-3")
    cache = transformers.DynamicCache(config=models[0].config)
    first = generate(models[1], PROMPT[:, :2], max_new_tokens=first_length, **{CACHE_ARGUMENT: cache}).cpu()
    prompt = torch.cat([first, PROMPT[:, :3]], dim=1)
    expected = generate(models[0], prompt)
    assert generate(models[1], prompt, **{CACHE_ARGUMENT: cache}).tolist() == expected.tolist()
    assert_same_state(cache, models[0](expected[:, :-1], use_cache=True)[CACHE_ARGUMENT])


@pytest.mark.parametrize(("name", "window"), [("qwen3.5", {}), ("gemma-4", {"sliding_window": 50}), ("gpt-oss", {})])
@pytest.mark.slow_except("qwen3.5-*", "gpt-oss-*")
def test_a_growing_cache_makes_no_new_plan(name, window, monkeypatch):
    small_sizes(monkeypatch, few_keys=64, chunk_tokens=32)
    models = pair(name, **window)
    compare(models, PADDED[:2])
    compare(models, PADDED[:2], max_new_tokens=200)
    assert stat("plans_compiled") == 0


def test_one_plan_serves_the_whole_context_and_prompts_at_any_depth(monkeypatch):
    small_sizes(monkeypatch, few_keys=16, chunk_tokens=8)
    models = pair("qwen3.5", max_position_embeddings=300)
    compare(models, torch.randint(1, 211, (1, 20)), max_new_tokens=2)
    with mock.patch.object(Plans, "trace") as trace:
        compare(models, torch.randint(1, 211, (1, 125)), max_new_tokens=170)
    trace.assert_not_called()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("depth", [256, 512])
@pytest.mark.slow_except("gpu-kernels-512", "software-kernels-256")
def test_a_step_appends_all_of_a_deep_head(depth):
    models = pair("gemma-3", head_dim=depth, num_attention_heads=2, num_key_value_heads=1)
    expected, actual = (generate(each, max_new_tokens=4, return_dict_in_generate=True) for each in models)
    assert_same_state(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])


def test_growing_never_holds_the_old_and_the_new_cache_whole():
    shapes = {Name(layer, KVShape): KVShape(2, 64, 64, torch.float32, None) for layer in range(8)}
    state = State.contiguous(shapes, dict.fromkeys(range(8), torch.device(DEVICE, 0)), 1, 1, None)
    state.grow(512)
    last = state.caches[Name(7, KVShape)]
    last.tensors[1][:] = torch.arange(512, device=DEVICE)[:, None]
    size = sum(each.nbytes for each in state.cache_tensors().values())
    others = torch.webgpu.memory_allocated() - size
    torch.webgpu.reset_peak_memory_stats()
    state.grow(1024)
    assert torch.webgpu.max_memory_allocated() - others < 2.2 * size
    assert last.tensors[1][0, 1, :512, 5].tolist() == list(range(512))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.slow_except("2")
def test_a_kept_cache_is_in_memory_only_once_while_it_grows(monkeypatch, rows):
    small_sizes(monkeypatch)
    reference = tiny_model("Llama", num_hidden_layers=8, head_dim=64, max_position_embeddings=4096)
    models = reference, torchwick.optimize(copy.deepcopy(reference))
    # The first reservation ends at 2,048 slots, and the cut leaves keys that are not contiguous.
    keys, prompt = (
        torch.randn(8, 2, rows, reference.config.num_key_value_heads, 2050, 64),
        torch.ones(rows, 2041).long(),
    )
    caches = [transformers.DynamicCache(config=reference.config) for _ in models]
    for model, cache in zip(models, caches, strict=True):
        for number, layer in enumerate(keys):
            cache.update(*(each.to(model.device) for each in layer), number)
        cache.crop(-10)
    expected = generate(reference, prompt, **{CACHE_ARGUMENT: caches[0]})

    others = torch.webgpu.memory_allocated() - keys.nbytes
    torch.webgpu.reset_peak_memory_stats()
    assert generate(models[1], prompt, **{CACHE_ARGUMENT: caches[1]}).tolist() == expected.tolist()
    # Growing adds half.
    assert torch.webgpu.max_memory_allocated() - others < 1.8 * keys.nbytes
    assert caches[1].get_seq_length() > 2048
    assert_same_state(caches[1], caches[0])


@pytest.mark.parametrize("place", ["cpu", DEVICE])
@pytest.mark.slow_except("webgpu")
def test_a_compiled_hybrid(place):
    reference, tokens = text_model("qwen3.5").requires_grad_(False), torch.randint(211, (2, 70))
    compiled = torch.compile(copy.deepcopy(reference).to(place), backend="webgpu", fullgraph=True)
    assert_same(compiled(tokens.to(place), use_cache=False).logits, reference(tokens).logits, 2e-4)
    assert 0 < stat("dispatches") < 60


def test_turned_experts_load_quantised_and_save_as_they_were(tmp_path):
    reference, model = pair("gpt-oss")
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(list(saved.state_dict().values()), list(reference.state_dict().values()), 0)
    assert generate(torchwick.load(tmp_path, quantize="q8_0")).equal(
        generate(torchwick.optimize(model, quantize="q8_0"))
    )
