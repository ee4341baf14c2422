"""Exported text models, through `torchwick.js`."""

import copy
import dataclasses
import json

import pytest
import torch
import torchwick
import transformers
from torchwick._export import variants

from tests.support import families
from tests.support.exports import Error, cpu_tokens, manifest_of, needs_chromium, sites  # noqa: F401
from tests.support.helpers import tiny_model
from tests.support.sparse_models import NEWER, sparse_model

pytestmark = needs_chromium

PROMPT = [(7 * number) % 200 + 1 for number in range(13)]


def dense(**overrides):
    return tiny_model("Qwen3", tie_word_embeddings=False, **overrides)


def quantized(model, block_type):
    """The model on the device, and one on the CPU with the same rounded weights."""
    on_device = torchwick.optimize(copy.deepcopy(model), quantize=block_type)
    model.load_state_dict({name: tensor.cpu() for name, tensor in on_device.state_dict().items()})
    return on_device, model


def pair_of(kind):
    """A model to export, and its reference."""
    if kind == "quantised-moe":
        return quantized(tiny_model("Qwen3Moe", tie_word_embeddings=False, **families.EXPERTS), "q4_0")
    # Keys of their true size need another kernel without subgroups.
    return (dense() if kind == "dense" else families.text_model("qwen3.5", linear_key_head_dim=128),) * 2


def check_two_turns(tab, reference, prompt=PROMPT, count=8):
    reply = tab.tokens(prompt, count)
    assert reply == cpu_tokens(reference, prompt, count)
    longer = [*prompt, *reply, 5, 6, 7]
    assert tab.tokens(longer, count) == cpu_tokens(reference, longer, count)
    assert tab.seen("dispatches") > 20 * count


# The chat page's tests run a dense model too.
@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("quantised-moe", "subgroups-4"),
        ("hybrid", "core"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("quantised-moe", "core"),
                ("hybrid", "subgroups-4"),
                ("dense", "core"),
                ("dense", "subgroups-4"),
            ]
        ),
    ],
)
def test_greedy_tokens_equal_the_cpus_over_two_turns(sites, kind, variant):
    model, reference = pair_of(kind)
    folder = sites.export(model, max_length=32)
    tab = sites.loaded(folder, variant)
    check_two_turns(tab, reference, count=7)
    assert tab.seen("readFrom")[0] == len(PROMPT) + 6
    formats = {weight["blocks"] for weight in manifest_of(folder)["weights"].values()}
    assert ("Q4_0" in formats) == (kind == "quantised-moe")
    if variant == "core":
        assert not tab.seen("devices[0].features.has('subgroups')")
        assert tab.seen("devices[0].limits.maxStorageBuffersPerShaderStage") == 8


@pytest.fixture(scope="module")
def hybrid(sites):
    """Its reply to PROMPT ends with the sixth token."""
    model = families.text_model("qwen3.5")
    model.generation_config.eos_token_id = cpu_tokens(model, PROMPT, 6)[-1]
    return model, sites.loaded(sites.export(model, max_length=32))


def test_steps_past_the_end_token_leave_a_recurrent_state_alone(hybrid):
    model, tab = hybrid
    # A clock that stands still makes any GPU seem quick enough for many steps in flight.
    tab.page.evaluate("performance.now = () => 0; seen.mostMapping = 0")
    reply = tab.tokens(PROMPT, 15)
    assert reply == cpu_tokens(model, PROMPT, 15) and len(reply) == 6
    assert tab.seen("mostMapping") > 5
    longer = [*PROMPT, *reply, 9]
    assert tab.tokens(longer, 6) == cpu_tokens(model, longer, 6)
    assert tab.seen("readFrom")[0] == len(PROMPT) + 5


@pytest.mark.parametrize("stop", ["stopper.abort()", "break"])
def test_a_stopped_reply_goes_back_to_its_snapshot(hybrid, stop):
    model, tab = hybrid
    prompt = PROMPT[:9] + [len(stop)] * 2
    reply = tab.page.evaluate(
        f"""async (prompt) => {{
          const [stopper, tokens] = [new AbortController(), []];
          performance.now = () => 0;
          for await (const {{ token }} of model.generate(prompt, {{ signal: stopper.signal }})) {{
            if (tokens.push(token) === 2) {stop};
          }}
          return tokens;
        }}""",
        prompt,
    )
    assert reply == cpu_tokens(model, prompt, 2)
    longer = [*prompt, *reply, 9, 10]
    assert tab.tokens(longer, 6) == cpu_tokens(model, longer, 6)
    assert tab.seen("readFrom")[0] == len(prompt) - 1


def test_another_text_starts_afresh_and_a_reply_ends_at_max_length(hybrid):
    model, tab = hybrid
    tab.tokens(PROMPT, 2)
    prompt = PROMPT[:3] + list(range(50, 76))
    pieces = tab.pieces(prompt)
    assert [piece["token"] for piece in pieces] == cpu_tokens(model, prompt, 3)
    assert [piece.get("finishReason") for piece in pieces] == [None, None, "length"]
    assert tab.pieces(PROMPT)[-1]["finishReason"] == "stop"
    assert tab.tokens([4], 3) == cpu_tokens(model, [4], 3)
    assert tab.tokens([4], 0) == []


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1] * 32, {}, "has 32 tokens, and with its reply it must fit in 32"),
        ([], {}, "The prompt is empty"),
        ([211], {}, "A token is 211. It must be a whole number from 0 to 210"),
        ([1.5], {}, "A token is 1.5"),
        ("Hello", {}, "without a tokenizer"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"topP": 2}, "topP is 2"),
        ([1], {"topK": "3"}, "topK is 3"),
        ([1], {"maxNewTokens": -1}, "maxNewTokens is -1"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_one_works(hybrid, prompt, options, message):
    model, tab = hybrid
    with pytest.raises(Error, match=message):
        tab.pieces(prompt, **options)
    assert tab.tokens([3, 4], 2) == cpu_tokens(model, [3, 4], 2)


def test_one_reply_is_written_at_a_time(hybrid):
    model, tab = hybrid
    first, refusal, second = tab.page.evaluate("""async () => {
      const reply = model.generate([3, 4], { maxNewTokens: 2 });
      const first = await reply.next();
      const refusal = await model.generate([5]).next().catch(String);
      const second = await reply.next();
      await reply.return();
      return [first.value.token, refusal, second.value.token];
    }""")
    assert "still writing another reply" in refusal
    assert [first, second] == cpu_tokens(model, [3, 4], 2)


def _chances(model, prompt, temperature, top_k, top_p):
    scores = model(torch.tensor([prompt])).logits[:, -1].detach() / temperature
    scores = transformers.TopKLogitsWarper(top_k or 211)(None, scores)
    return transformers.TopPLogitsWarper(top_p)(None, scores)[0].softmax(-1)


@pytest.mark.parametrize(("top_k", "top_p"), [(6, 0.8), pytest.param(0, 0.3, marks=pytest.mark.slow)])
def test_draws_have_transformers_distribution_and_follow_the_seed(hybrid, top_k, top_p):
    model, tab = hybrid
    options, count = {"temperature": 0.5, "topK": top_k, "topP": top_p}, 150
    drawn = torch.tensor([tab.tokens([3], 1, seed=seed, **options)[0] for seed in range(count)]).bincount(minlength=211)
    expected = count * _chances(model, [3], 0.5, top_k, top_p)
    assert (drawn > 0).equal(expected > 0)
    assert ((drawn - expected).abs() <= 3.5 * expected.sqrt()).all()
    replies = [tab.tokens(PROMPT, 6, seed=seed, **options) for seed in (1, 2, 1)]
    assert replies[0] == replies[2] != replies[1]


def test_the_shaders_for_wide_subgroups_are_valid(sites):
    """No adapter here can run them."""
    model = torchwick.optimize(dense(dtype=torch.bfloat16), quantize="q8_0")
    folder = sites.export(model, max_length=600)
    programs = [each["program"] for each in manifest_of(folder)["variants"] if each["needs"]["subgroupSize"] == 32]
    shaders = [each for file in programs for each in json.loads((folder / file["path"]).read_text())["shaders"]]
    assert any("dot4I8Packed" in shader["source"] for shader in shaders)
    errors = sites.open().page.evaluate(
        """async (shaders) => {
          const adapter = (await navigator.gpu.requestAdapter()) ?? (await navigator.gpu.requestAdapter());
          const device = await adapter.requestDevice({ requiredFeatures: ["subgroups"] });
          const infos = shaders.map(({ source }) => device.createShaderModule({ code: source }).getCompilationInfo());
          const messages = (await Promise.all(infos)).flatMap((info) => info.messages);
          return messages.filter(({ type }) => type === "error").map(({ message }) => message);
        }""",
        shaders,
    )
    assert errors == []


@pytest.mark.slow
@pytest.mark.parametrize("name", families.TEXT)
def test_every_family(sites, name):
    model = families.text_model(name)
    tab = sites.loaded(sites.export(model, max_length=32))
    # Some cross the end of their short RoPE in this reply, and must then not keep their keys.
    assert tab.tokens(PROMPT[:9], 8) == cpu_tokens(model, PROMPT[:9], 8)
    check_two_turns(tab, model, count=7)
    assert tab.tokens(PROMPT[:5], 3) == cpu_tokens(model, PROMPT[:5], 3)


@NEWER
@pytest.mark.slow
@pytest.mark.parametrize("name", ["flash-next", "glm-5", "kimi-linear"])
def test_an_indexer_or_a_latent(sites, name):
    model = sparse_model(name)
    check_two_turns(sites.loaded(sites.export(model, max_length=32)), model, count=7)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gemma-3"])
def test_a_model_with_a_tower_takes_text(sites, name):
    model = families.vision_model(name)
    check_two_turns(sites.loaded(sites.export(model, max_length=32)), model, count=7)


@pytest.mark.slow
def test_keys_and_values_of_different_sizes(sites):
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
    model = tiny_model("DeepseekV3", num_key_value_heads=4, **sizes)
    check_two_turns(sites.loaded(sites.export(model, max_length=600)), model)


@pytest.mark.slow
def test_an_adapter_and_the_generation_configs_penalty(sites):
    import peft

    model = peft.get_peft_model(dense(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)).eval()
    plain = cpu_tokens(model, PROMPT, 7)
    model.generation_config.repetition_penalty = 0.6
    assert cpu_tokens(model, PROMPT, 7) != plain
    check_two_turns(sites.loaded(sites.export(model, max_length=32)), model, count=7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("kind", ["an embedding's", "one for both", "a copy of the output", "trainable tokens", "DoRA"])
def test_adapters_over_tied_layers(sites, kind):
    from tests.support.adapters import KINDS, TRAINED_TOKENS, adapted

    model = adapted(tiny_model("Qwen3", tie_word_embeddings=True), KINDS[kind][0]())
    check_two_turns(sites.loaded(sites.export(model, max_length=32)), model, [*PROMPT[:9], *TRAINED_TOKENS], count=7)


@pytest.mark.slow
def test_chunks_that_are_padded_at_the_end_of_the_cache(sites):
    """Each prompt goes on from the last, so the wide readers start at every distance from the last slot."""
    model = families.text_model("gemma-3")
    tab, text = sites.loaded(sites.export(model, max_length=512)), torch.randint(1, 211, (511,)).tolist()
    for length in (300, 400, 470, 490, 503, 506, 511, 385, 511):
        assert tab.tokens(text[:length], 1) == cpu_tokens(model, text[:length], 1)


@pytest.mark.slow
def test_an_8_bit_cache_gives_the_native_tokens(sites):
    model = torchwick.optimize(dense(head_dim=32), cache_dtype="q8_0")
    native = model.generate(torch.tensor([PROMPT], device="webgpu"), max_new_tokens=8)[0, len(PROMPT) :].tolist()
    assert sites.loaded(sites.export(model, max_length=600), "core").tokens(PROMPT, 8) == native


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["software", "core", "subgroups-4"])
@pytest.mark.parametrize("kind", ["dense", "quantised-moe", "hybrid"])
def test_wide_chunks_and_a_reply_that_outgrows_the_step_for_few_keys(sites, kind, variant):
    model, reference = pair_of(kind)
    tab = sites.loaded(sites.export(model, max_length=1024), variant)
    for length in (100, 507):
        check_two_turns(tab, reference, torch.randint(1, 211, (length,)).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["discrete", "integrated"])
def test_the_other_profiles_on_this_adapters_subgroups(sites, monkeypatch, profile):
    narrow = next(each for each in variants.VARIANTS if each.name == "subgroups-4")
    monkeypatch.setattr(variants, "VARIANTS", [dataclasses.replace(narrow, profile=profile)])
    model, reference = pair_of("hybrid")
    check_two_turns(sites.loaded(sites.export(model, max_length=600), "subgroups-4"), reference)


@pytest.mark.slow
def test_scores_that_are_not_finite_are_an_error(sites):
    model = dense()
    model.model.embed_tokens.weight.data[9] = torch.nan
    tab = sites.loaded(sites.export(model, max_length=32))
    for temperature in (0, 1):
        with pytest.raises(Error, match="not finite"):
            tab.tokens([3, 9, 4], 4, temperature=temperature)
    assert tab.tokens([3, 4], 4) == cpu_tokens(model, [3, 4], 4)
