"""The fast generate(), against transformers' own on the CPU."""

import copy
import functools
import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchwick
import transformers
from torchwick._decoding.plans import Plans
from torchwick._extension import native
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._hf.traits import context_length

from tests.support.generation import (
    PADDED,
    PROMPT,
    Collector,
    assert_near_the_best,
    assert_same_cache,
    compare,
    generate,
    pair,
)
from tests.support.helpers import DEVICE, FAMILIES, assert_same, run_python, stat, tiny_model

WINDOWED = {
    "Mistral": {"sliding_window": 5},
    "Gemma3Text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.fixture(scope="module")
def models():
    return pair("Qwen2")


@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize("family", [*FAMILIES, *WINDOWED])
def test_greedy_tokens_equal_the_cpus(family):
    models = pair(family, **WINDOWED.get(family, {}))
    compare(models)
    compare(models, PADDED)


@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize(("family", "dtype"), [("Qwen2", torch.float32), ("Qwen3", torch.bfloat16)])
def test_a_step_takes_at_most_six_dispatches_a_layer_and_one_readback(family, dtype):
    def cost_of_a_step(layers):
        model, costs = torchwick.optimize(tiny_model(family, dtype, num_hidden_layers=layers)), []
        for count in (2, 3):
            torch.webgpu.reset_stats()
            generate(model, torch.randint(1, 211, (1, 520)), max_new_tokens=count)
            costs.append((stat("dispatches"), stat("readbacks")))
        return [more - fewer for fewer, more in zip(*costs, strict=True)]

    (one, _), (two, readbacks) = cost_of_a_step(1), cost_of_a_step(2)
    assert 0 < two - one <= 6
    assert readbacks == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_models_choose_a_token_that_f32_rates_near_the_best(dtype):
    model = tiny_model("Qwen3", dtype)
    exact = copy.deepcopy(model).float()
    assert_near_the_best(generate(torchwick.optimize(model)).cpu(), exact)


def test_repetition_penalty(models):
    assert not compare(models, PADDED, repetition_penalty=0.7).equal(compare(models, PADDED, repetition_penalty=1.8))


def test_suppressed_tokens(models):
    """One of them is outside the vocabulary."""
    favourites = compare(models)[0, :3].tolist()
    assert not set(compare(models, suppress_tokens=[9999, *favourites])[0].tolist()) & set(favourites)


def test_rows_end_at_different_times_on_any_of_several_tokens(models):
    free = compare(models, PADDED)
    ends = [free[0, 1].item(), free[1, 4].item(), free[2, 7].item()]
    assert compare(models, PADDED, eos_token_id=ends, pad_token_id=7).shape[1] <= 8
    twins = torch.tensor([[8, 3, 77, 21, 200, 6, 54], [8, 3, 77, 21, 200, 6, 31]])
    expected, actual = (generate(each, twins, eos_token_id=ends[1], return_dict_in_generate=True) for each in models)
    assert_same_cache(actual[CACHE_ARGUMENT], expected[CACHE_ARGUMENT])


@pytest.mark.parametrize("minimum", [{"min_new_tokens": 3}, {"min_length": 10}, {"min_new_tokens": 2}])
def test_minimum_lengths(models, minimum):
    compare(models, eos_token_id=compare(models)[0, 2].item(), **minimum)


def test_one_token_in_and_one_out(models):
    assert compare(models, PROMPT[:, :1], max_new_tokens=1).shape == (1, 1)
    assert compare(models, max_new_tokens=None, max_length=9).shape == (1, 2)


@pytest.mark.usefixtures("gpu_kernels")
def test_long_prompts_and_a_growing_cache_need_no_new_shader():
    models = pair("Qwen3", max_position_embeddings=2048)
    native.forget_shaders()
    compare(models)
    for length, count in [(45, 3), (250, 270), (1100, 3)]:
        compare(models, torch.randint(1, 211, (1, length)), max_new_tokens=count)
        assert stat("shaders_compiled") == 0 < stat("plans_compiled")


@pytest.mark.skipif(torch.webgpu.get_device_properties().kind == "software", reason="takes a minute without a GPU")
def test_a_prompt_of_32768_tokens_takes_linear_memory():
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    models, peaks = pair("Qwen3", max_position_embeddings=33000, **sizes), []
    for length in (8192, 32768):
        torch.webgpu.reset_peak_memory_stats()
        before = torch.webgpu.memory_allocated()
        compare(models, torch.randint(1, 211, (1, length)), max_new_tokens=4)
        peaks.append(torch.webgpu.max_memory_allocated() - before)
    assert peaks[1] < 4 * peaks[0]


@pytest.mark.parametrize("family", ["Qwen2", "Gemma3Text"])
def test_a_kept_cache_holds_no_step_past_the_end_and_serves_the_next_turn(family):
    models = pair(family, **WINDOWED.get(family, {}))
    end = compare(models)[0, 3].item()
    caches = [transformers.DynamicCache(config=models[0].config) for _ in models]
    prompt = PROMPT
    for _ in range(2):
        expected, actual = (
            generate(each, prompt, past_key_values=cache, eos_token_id=end)
            for each, cache in zip(models, caches, strict=True)
        )
        assert actual.tolist() == expected.tolist()
        assert_same_cache(caches[1], caches[0])
        prompt = torch.cat([expected, PROMPT[:, :3]], dim=1)


def test_a_streamer_gets_every_token_and_no_more(models):
    streamer = Collector()
    tokens = generate(models[1], streamer=streamer, eos_token_id=compare(models)[0, 4].item())
    assert (streamer.tokens, streamer.ended) == (tokens[0].tolist(), True)


def test_ctrl_c_stops_at_once_and_leaves_the_model_usable(models):
    # A process that was started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    streamer = Collector(lambda count: count == 10 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        generate(models[1], streamer=streamer, max_new_tokens=400)
    assert len(streamer.tokens) == 10
    compare(models)


@pytest.mark.parametrize(
    "filters",
    [
        {"top_k": 0, "temperature": 0.4},
        {"top_k": 9, "temperature": 0.7, "repetition_penalty": 1.5},
        {"top_k": 0, "top_p": 0.3},
        {"top_k": 30, "top_p": 0.6, "temperature": 0.5},
        {"top_k": 0, "min_p": 0.4},
        {"top_k": 40, "min_p": 0.3},
    ],
)
def test_sampling_follows_transformers_distribution(models, filters):
    options = {"do_sample": True, "max_new_tokens": 1, **filters}
    scores = generate(models[0], PROMPT[:, :2], output_scores=True, return_dict_in_generate=True, **options).scores
    draws = torch.cat([generate(models[1], PROMPT[:, :2].repeat(64, 1), **options)[:, -1].cpu() for _ in range(16)])
    expected, seen = len(draws) * scores[0][0].softmax(0), draws.bincount(minlength=211)
    assert not seen[expected == 0].any()
    assert seen[expected > 12].all()
    common = expected > 5
    assert ((seen - expected).square() / expected)[common].sum() < common.sum() + 5 * (2 * common.sum()).sqrt()


def test_seeds_repeat_and_a_step_past_the_end_draws_nothing(models):
    def sample(seed, **options):
        torch.manual_seed(seed)
        return generate(models[1], do_sample=True, **options)[
            0, PROMPT.shape[1] :
        ].tolist(), torch.webgpu.get_rng_state().tolist()

    tokens, _ = sample(1)
    assert tokens == sample(1)[0] != sample(2)[0]
    assert len(set(tokens)) > 6
    assert sample(1, eos_token_id=tokens[3]) == sample(1, max_new_tokens=tokens.index(tokens[3]) + 1)


class EvenTokens(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.masked_fill(torch.arange(211, device=scores.device) % 2 == 1, -torch.inf)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2, "no_repeat_ngram_size": 3}, "NoRepeatNGram"),
        ({"logits_processor": [EvenTokens()]}, "EvenTokens"),
        ({"prompt": torch.tensor([[5, 0, 7, 9]])}, "not padded on the left"),
    ],
)
def test_other_requests_are_right_through_transformers_loop_with_one_warning_each(models, options, reason):
    with pytest.warns(torchwick.SlowLoopWarning, match=reason):
        generate(models[1], **options)
    assert generate(models[1], **options).tolist() == generate(models[0], **options).tolist()


def test_bans_and_biases_stay_on_the_fast_path(models):
    reply = generate(models[0], PADDED)[1, PADDED.shape[1] :].tolist()
    edits = {
        "suppress_tokens": reply[:2],
        "begin_suppress_tokens": reply[:1],
        "bad_words_ids": [reply[2:5], [PADDED[0, -1].item(), generate(models[0], PADDED)[0, PADDED.shape[1]].item()]],
        "sequence_bias": [[reply[1:2], -1.5], [[reply[0], 9], 30.0], [[9], 0.5]],
    }
    plain = generate(models[0], PADDED).tolist()
    for options in [*({name: value} for name, value in edits.items()), edits | {"repetition_penalty": 1.3}]:
        assert (
            generate(models[1], PADDED, **options).tolist() == generate(models[0], PADDED, **options).tolist() != plain
        )
    with pytest.raises(ValueError, match="token 211 has a bias or a ban"):
        generate(models[1], bad_words_ids=[[3, 211]])


def test_scores_and_logits_stay_on_the_fast_path_also_for_rows_that_have_ended(models):
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True, "repetition_penalty": 1.4}
    options |= {"eos_token_id": generate(models[0], PADDED, **options).sequences[0, -8].item(), "min_new_tokens": 2}
    expected, actual = (generate(each, PADDED, **options) for each in models)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same([actual.scores, actual.logits], [expected.scores, expected.logits], 1e-4)
    assert generate(models[1], output_logits=True, return_dict_in_generate=True).scores is None


def test_the_scores_of_a_draw_are_those_that_its_filters_leave(models):
    options = {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.8, "min_p": 0.2, "max_new_tokens": 1}
    expected, actual = (
        generate(each, PADDED, output_scores=True, return_dict_in_generate=True, **options) for each in models
    )
    assert_same(actual.scores, expected.scores, 1e-4)


def test_a_row_that_has_ended_leaves_the_batch(models, monkeypatch):
    rows, trace = [], Plans.trace
    monkeypatch.setattr(Plans, "trace", lambda *given: rows.append((given[1].kind, given[1].rows)) or trace(*given))
    prompts = torch.cat([PADDED, PADDED.flip(1).clamp(min=1)])
    replies = generate(models[0], prompts, max_new_tokens=40)[:, PADDED.shape[1] :].tolist()
    options = {
        "eos_token_id": [next(each for each in reply if each not in replies[4]) for reply in replies[:4] + replies[5:]]
    }
    expected, actual = (generate(each, prompts, max_new_tokens=40, **options) for each in models)
    assert actual.tolist() == expected.tolist()
    assert expected[4].tolist()[-40:] == replies[4]
    assert ("decode", 1) in rows[rows.index(("decode", 6)) :]


@pytest.mark.parametrize("options", [{}, {"do_sample": True}])
def test_logits_that_are_not_finite_are_an_error(options):
    _, model = pair("Qwen2", num_hidden_layers=1, tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[PADDED[2, -1]] = torch.nan
    with pytest.raises(RuntimeError, match="row 2: the model's logits are not finite"):
        generate(model, PADDED, **options)
    generate(model, PADDED[:2], max_new_tokens=1, **options)


def test_an_overridden_preparation_of_the_inputs_takes_effect():
    models = pair("Qwen2", num_hidden_layers=1)
    for model in models:
        usual = model.prepare_inputs_for_generation
        shifted = lambda ids, usual=usual, **options: usual((ids + 1) % 211, **options)  # noqa: E731
        model.prepare_inputs_for_generation = functools.wraps(usual)(shifted)
    with pytest.warns(torchwick.SlowLoopWarning, match="overridden"):
        assert generate(models[1]).tolist() == generate(models[0]).tolist()


def test_a_cache_for_a_shorter_window_goes_to_transformers_loop():
    models, narrow = pair("Mistral", sliding_window=9), tiny_model("Mistral", sliding_window=3).config
    with pytest.warns(torchwick.SlowLoopWarning, match="a shorter window"):
        expected, actual = (generate(each, past_key_values=transformers.DynamicCache(config=narrow)) for each in models)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(("family", "overrides"), [("Qwen3", {}), ("Mixtral", {"num_local_experts": 2})])
def test_autocast_takes_the_fast_path_and_leaves_no_trace(family, overrides):
    models = pair(family, **overrides)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_near_the_best(generate(models[1]).cpu(), models[0])
        assert models[1](PROMPT.to(DEVICE)).logits.dtype == torch.bfloat16
    compare(models)


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 131072),
        ({"rope_type": "yarn", "factor": 32.0}, 262144),
    ],
)
def test_only_some_kinds_of_rope_scaling_extend_the_context(rope, context):
    rope = rope | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}
    assert context_length(tiny_model("Llama", max_position_embeddings=131072, rope_parameters=rope)) == context


def test_a_saved_model_is_still_fast_in_another_process(models, tmp_path):
    torch.save(models[1], tmp_path / "model.pt")
    code = """
        import sys, torch, torchwick
        model = torch.load(sys.argv[1], weights_only=False)
        model.generate(torch.tensor([[8, 3]], device="webgpu"), max_new_tokens=12)
        print(torch.webgpu.stats()["dispatches"])
    """
    done = run_python(code, tmp_path / "model.pt")
    assert 0 < int(done.stdout) < 50 * 12, done.stderr


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("Jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}, "neither the gated delta"),
        (
            "Llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "dynamic RoPE",
        ),
    ],
)
def test_other_models_are_right_with_one_notice(family, overrides, reason):
    reference, model = pair(family, **overrides)
    with pytest.warns(torchwick.SlowLoopWarning, match=reason):
        generate(model)
    assert generate(model).tolist() == generate(reference).tolist()


def test_a_model_that_drops_keyword_arguments_takes_the_fast_path():
    compare(pair("StableLm"), PADDED)


@pytest.mark.parametrize(("family", "overrides"), [("OPT", {"ffn_dim": 64, "init_std": 0.2}), ("GPT2", {})])
def test_models_that_ask_for_the_caches_length_or_look_for_padding_take_the_fast_path(family, overrides):
    compare(pair(family, tie_word_embeddings=False, **overrides), PADDED)


def test_a_model_that_caches_a_latent_keeps_its_cache_on_the_fast_path():
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
    models = pair("DeepseekV3", **sizes, head_dim=8, num_key_value_heads=4, first_k_dense_replace=2)
    first = generate(models[1], max_new_tokens=3, return_dict_in_generate=True)
    rest = generate(models[1], first.sequences, max_new_tokens=9, **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]})
    assert rest.tolist() == generate(models[0]).tolist()


def test_a_model_without_a_context_limit_takes_any_prompt():
    config = transformers.XLNetConfig(vocab_size=211, d_model=32, n_layer=1, n_head=2, d_inner=32)
    reference = transformers.XLNetLMHeadModel(config).eval()
    with pytest.warns(torchwick.SlowLoopWarning):
        assert generate(torchwick.optimize(copy.deepcopy(reference))).tolist() == generate(reference).tolist()


def test_changes_to_the_model_take_effect():
    models = pair("Qwen2")
    seen = [compare(models)]
    for change in (
        lambda layer: layer.mlp.down_proj.weight.data.mul_(-2),
        lambda layer: setattr(layer.mlp.up_proj, "weight", torch.nn.Parameter(layer.mlp.up_proj.weight.flip(0))),
        lambda layer: setattr(layer.self_attn, "scaling", 2.0),
    ):
        for model in models:
            change(model.model.layers[0])
        seen.append(compare(models))
        assert not seen[-1].equal(seen[-2])


def test_an_optimized_model_is_an_ordinary_one(tmp_path):
    gc.collect()
    before = torch.webgpu.memory_allocated()
    reference, model = pair("Qwen2", tie_word_embeddings=True)
    compare((reference, model))
    assert torchwick.optimize(model) is model
    assert type(model) is type(reference)
    assert model.config._attn_implementation == reference.config._attn_implementation
    assert_same(list(model.state_dict().values()), list(reference.state_dict().values()), 0)
    model.save_pretrained(tmp_path)
    assert generate(model.to("cpu")).equal(generate(reference))
    gc.collect()
    assert torch.webgpu.memory_allocated() == before
    compare((reference, torchwick.load(tmp_path)))
    assert torchwick.load(tmp_path, torch.float16).dtype == torch.float16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompt": PROMPT[:, :0]}, ValueError, "empty"),
        ({"prompt": PROMPT.repeat(1, 5000)}, ValueError, "35000 tokens.*32768"),
        ({"prompt": PROMPT + 50}, IndexError, "index 250"),
        ({"do_sample": True, "temperature": -1.0}, ValueError, "temperature"),
        ({"do_sample": True, "top_p": -0.5}, ValueError, "top_p"),
    ],
)
def test_bad_requests_are_named_and_the_model_still_works(models, options, error, message):
    with pytest.raises(error, match=message):
        generate(models[1], **options)
    compare(models)


@pytest.mark.real_checkpoint
def test_a_real_checkpoint_stops_at_a_string(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt").to(DEVICE)
    model = torchwick.load(checkpoint)
    assert model.dtype == torch.bfloat16
    tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False, stop_strings="Friday", tokenizer=tokenizer)
    assert tokenizer.decode(tokens[0]).endswith("Wednesday, Thursday, Friday")


def test_threads_share_a_model():
    reference, model = pair("Qwen2")
    prompts = [PROMPT.repeat(1, count) for count in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda prompt: generate(model, prompt).tolist(), prompts))
    assert replies == [generate(reference, prompt).tolist() for prompt in prompts]


def test_threads_that_sample_at_once_draw_other_numbers(models):
    all_started = threading.Barrier(3)

    def sample(_):
        streamer = Collector(lambda count: count == PROMPT.numel() + 1 and all_started.wait(60))
        return tuple(generate(models[1], do_sample=True, streamer=streamer)[0].tolist())

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(sample, range(3)))) == 3
