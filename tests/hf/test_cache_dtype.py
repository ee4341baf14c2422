"""Keys and values in Q8_0, against transformers on the CPU with a cache that `gguf` rounds."""

import copy
import io
import json

import gguf
import pytest
import torch
import torchwick
import transformers
from perplexity import perplexity, perplexity_of_decoding
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torchwick._decoding import quantized_cache
from torchwick._extension import native
from torchwick._hf import drafts
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from torchwick._weights.quantized import to_blocks

from tests.support.chats import THINKING, replies_in, speaking_ascii
from tests.support.checkpoints_on_disk import byte_tokenizer, saved
from tests.support.children import in_small_buffers
from tests.support.drafts import blurred
from tests.support.families import IMAGE, IMAGE_END, IMAGE_START, image_inputs, text_model, vision_model
from tests.support.few_rows import in_a_step, in_bytes, relative_error, rounding  # noqa: F401
from tests.support.generation import PADDED, PROMPT, generate
from tests.support.helpers import DEVICE, assert_same, moved, small_sizes, stat, tiny_model
from tests.support.llama_tools import TEXT
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, with_head
from tests.support.quantized_cache import (
    KEEPING,
    Q8_0,
    SIZES,
    assert_same_keys,
    compare,
    expected_of,
    optimized,
    rounded,
)


@pytest.fixture(scope="module")
def models():
    reference = tiny_model("Qwen3", **SIZES)
    return reference, optimized(reference)


@pytest.fixture
def small_capacities(monkeypatch):
    small_sizes(monkeypatch, few_keys=16, chunk_tokens=24)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("depth", "dtype"), [(32, torch.float32), (96, torch.bfloat16), (128, torch.float16)])
def test_a_write_makes_ggufs_blocks_in_its_slots_and_no_others(depth, dtype):
    cache = quantized_cache.grown(torch.empty(1, 1, 0, depth, dtype=dtype, device=DEVICE), 24, 0)[0, 0]
    values, slots = torch.randn(24, depth).to(dtype), torch.tensor([23, 0, 7, 8, 4], dtype=torch.int32)
    native.write_slots(cache, torch.arange(24, dtype=torch.int32, device=DEVICE), values.to(DEVICE))
    values[slots] = (torch.randn(5, depth) * torch.tensor([[1], [0], [1e-3], [1e3], [5]])).to(dtype)
    new = moved([slots, values[slots]], DEVICE)
    torch.webgpu.reset_stats()
    native.write_slots(cache, *new)
    assert stat("dispatches") == 1
    actual = to_blocks(cache)
    expected = torch.from_numpy(gguf.quantize(values.float().numpy(), Q8_0)).view_as(actual)
    # WGSL does not round a division exactly, which decides ties.
    assert (actual != expected).float().mean() < 0.005
    assert (actual.view(torch.int8).int() - expected.view(torch.int8)).abs().max() <= 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_block(value):
    cache, values = quantized_cache.grown(torch.empty(1, 1, 0, 64, device=DEVICE), 8, 0)[0, 0], torch.randn(8, 64)
    values[3, 40] = value
    native.write_slots(cache, torch.arange(8, dtype=torch.int32, device=DEVICE), values.to(DEVICE))
    assert cache.cpu().view(16, 32).isfinite().all(1).tolist() == [block != 7 for block in range(16)]
    with pytest.raises(RuntimeError, match="cannot be changed in place"):
        cache.zero_()


@pytest.mark.parametrize(("depth", "group", "queries"), [(128, 4, 1), (256, 6, 1), (64, 3, 2)])
def test_a_step_in_16_bits_rounds_its_queries_to_meet_the_keys(rounding, depth, group, queries):
    # The keys grow, so that the largest score moves again and again.
    keys, values = torch.randn(2, 1, 2, 640, depth) * torch.linspace(1, 6, 640)[:, None]
    caches = [quantized_cache.grown(torch.empty(1, 2, 0, depth, device=DEVICE).half(), 640, 0) for _ in range(2)]
    for cache, rows in zip(caches, (keys, values), strict=True):
        native.write_slots(cache.flatten(0, 2), torch.arange(1280, dtype=torch.int32, device=DEVICE), rows.to(DEVICE))
    query, bounds = torch.randn(1, 2 * group, queries, depth).half(), torch.tensor([3, 601], dtype=torch.int32)

    def attend(query, bounds):
        return native.attend_between(query, *caches, *bounds, native.Scoring(depth**-0.5))

    stored = [torch.from_numpy(gguf.dequantize(to_blocks(each).numpy(), Q8_0)) for each in caches]
    seen = [each.view(keys.shape)[:, :, 3:601] for each in stored]
    exact, expected = (sdpa(each, *seen, enable_gqa=True) for each in (query.float(), in_bytes(query)))
    actual = in_a_step(attend, query, bounds)
    # An element on the edge between two levels may fall either way, which spoils the odd row.
    assert (actual - expected).abs().median() < (actual - exact).abs().median() / 4
    assert relative_error(actual, expected) < 0.02


@pytest.mark.usefixtures("gpu_kernels", "small_capacities")
def test_a_padded_batch_that_is_read_in_chunks_and_grows():
    reference = tiny_model("Qwen3", **SIZES)
    prompt = torch.randint(1, 211, (2, 21))
    expected = expected_of(reference, PADDED, max_new_tokens=14).sequences
    model = optimized(reference)
    assert generate(model, PADDED, max_new_tokens=14).tolist() == expected.tolist()
    compare(reference, model, prompt, max_new_tokens=14)


def test_a_cache_stays_in_8_bits_between_calls(models):
    reference, model = models
    first = compare(reference, model)
    cache = first[CACHE_ARGUMENT]
    known = cache.layers[1].keys.cpu()
    longer = torch.cat([first.sequences.cpu(), PROMPT], dim=1)
    expected = expected_of(reference, longer)
    assert generate(model, longer, **{CACHE_ARGUMENT: cache}).tolist() == expected.sequences.tolist()
    assert_same_keys(cache, expected[CACHE_ARGUMENT])
    assert cache.layers[1].keys[:, :, : known.shape[2]].cpu().equal(known)
    assert {native.block_format(each) for layer in cache.layers for each in (layer.keys, layer.values)} == {"Q8_0"}

    before = torch.webgpu.memory_allocated()
    cache.layers.clear()
    elements = 2 * 2 * 2 * 512 * 32
    assert before - torch.webgpu.memory_allocated() == pytest.approx(elements * 34 / 32, rel=0.2)


@pytest.mark.parametrize("way", ["floats", "saved", "cropped", "to floats", "forward"])
def test_a_cache_goes_on_in_any_form(models, way):
    reference, model = models
    plain = torchwick.optimize(copy.deepcopy(reference))
    first = generate(plain if way == "floats" else model, **KEEPING)
    cache, text = first[CACHE_ARGUMENT], first.sequences.cpu()
    if way == "saved":
        torch.save((model, cache), file := io.BytesIO())
        model, cache = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    elif way == "cropped":
        cache.crop(-5)
    elif way == "forward":
        with torch.no_grad():
            model(first.sequences[:, -1:], **{CACHE_ARGUMENT: cache})
        text = torch.cat([text, PROMPT], dim=1)
    known = cache.layers[0].keys.cpu()
    actual = generate(plain if way == "to floats" else model, text, **{CACHE_ARGUMENT: cache}, max_new_tokens=3)
    assert actual.tolist() == expected_of(reference, text, max_new_tokens=3).sequences.tolist()
    assert native.block_format(cache.layers[0].keys) == (None if way == "to floats" else "Q8_0")
    assert_same(cache.layers[0].keys[:, :, : known.shape[2]], known if way == "to floats" else rounded(known), 1e-5)


@pytest.mark.usefixtures("small_capacities")
@pytest.mark.parametrize(
    "name", ["gemma-3", "qwen3.5", *(pytest.param(each, marks=pytest.mark.slow) for each in ("gemma-4", "gpt-oss"))]
)
def test_windows_and_hybrids(name):
    reference = text_model(name, head_dim=32)
    model = optimized(reference)
    first = compare(reference, model, torch.randint(1, 211, (1, 55)), max_new_tokens=14)
    longer = torch.cat([first.sequences.cpu(), PROMPT], dim=1)
    actual = generate(model, longer, **{CACHE_ARGUMENT: first[CACHE_ARGUMENT]})
    assert actual.tolist() == expected_of(reference, longer).sequences.tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_long_chunks_and_many_keys_in_16_bits(dtype):
    reference, prompt = tiny_model("Qwen3", **SIZES | {"head_dim": 64}), torch.randint(1, 211, (1, 600))

    def worst_error(cache_dtype):
        model = torchwick.optimize(copy.deepcopy(reference).to(dtype), cache_dtype=cache_dtype)
        actual = generate(model, prompt, **KEEPING)
        expected = expected_of(reference, actual.sequences[:, :-1].cpu(), max_new_tokens=1, attention_mask=None)
        ours, theirs = (each[CACHE_ARGUMENT].layers[1].values.cpu() for each in (actual, expected))
        return (ours - theirs).abs().mean(-1).max()

    assert worst_error("q8_0") < 1.5 * worst_error(None)


def test_drafts_change_nothing(models):
    reference, model = models
    with drafts.always_the_most():
        compare(
            reference, model, switches={"assistant_model": optimized(blurred(reference)), "num_assistant_tokens": 3}
        )
    assert 0 < stat("drafts_accepted") < stat("drafts_checked")


@pytest.mark.slow
def test_a_head_follows_its_model(tmp_path):
    reference, head = with_head("qwen3.5", head_dim=32)
    model = torchwick.load(add_to_checkpoint(saved(tmp_path, reference), checkpoint_tensors(head)), cache_dtype="q8_0")
    with drafts.always_the_most():
        compare(reference, model, switches={"use_mtp": True, "num_assistant_tokens": 2})
    assert stat("drafts_accepted") > 0


@pytest.mark.slow
def test_a_prompt_with_an_image():
    reference = vision_model("qwen3.5", head_dim=32)
    prompt = torch.tensor([[5, IMAGE_START, *[IMAGE] * 4, IMAGE_END, 9]])
    inputs = image_inputs("qwen3.5", prompt)
    actual = generate(optimized(reference), prompt, **moved(inputs, DEVICE), **KEEPING)
    assert actual.sequences.tolist() == expected_of(reference, prompt, **inputs).sequences.tolist()
    assert native.block_format(actual[CACHE_ARGUMENT].layers[1].keys) == "Q8_0"


@pytest.mark.slow
def test_keys_that_are_larger_than_a_buffer():
    in_small_buffers("""
        import torch
        from tests.support.helpers import tiny_model
        from tests.support.quantized_cache import SIZES, compare, optimized
        heads = dict(num_attention_heads=32, num_key_value_heads=32, head_dim=96, num_hidden_layers=1)
        reference = tiny_model("Llama", **SIZES | heads)
        keys = compare(reference, optimized(reference), max_new_tokens=4)["past_key_values"].layers[0].keys
        assert keys.untyped_storage().nbytes() / 4 > torch.webgpu.get_device_properties().max_buffer_bytes
    """)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_kernels")
def test_rounding_costs_a_layer_one_dispatch():
    def cost_of_a_step(cache_dtype):
        model, costs = torchwick.optimize(tiny_model("Llama", torch.bfloat16, **SIZES), cache_dtype=cache_dtype), []
        for count in (2, 3):
            torch.webgpu.reset_stats()
            generate(model, max_new_tokens=count)
            costs.append(stat("dispatches"))
        return costs[1] - costs[0]

    assert cost_of_a_step("q8_0") <= cost_of_a_step(None) + 2


def test_the_commands_take_it(command, tmp_path, monkeypatch):
    reference, tokenizer = (
        speaking_ascii(tiny_model("Qwen3", vocab_size=256, **SIZES)),
        byte_tokenizer(template=THINKING),
    )
    folder, grown, kept = saved(tmp_path, reference, tokenizer), quantized_cache.grown, []
    monkeypatch.setattr(quantized_cache, "grown", lambda *arguments: kept.append(arguments[2]) or grown(*arguments))
    output = command("chat", folder, "--cache-dtype", "Q8_0", "--max-new-tokens", 8, stdin="One\nTwo")
    history, expected = "", []
    for text in ("One", "Two"):
        history += f"u:{text};a:"
        prompt = torch.tensor([tokenizer.encode(history + "<think>")])
        tokens = expected_of(reference, prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8).sequences
        expected.append(tokenizer.decode(tokens[0, prompt.shape[1] :]))
        history += expected[-1][-5:] + ";"
    assert replies_in(output) == expected
    assert kept

    kept.clear()
    monkeypatch.setattr("torchwick._cli.bench._WARM_UP_SECONDS", 0)
    monkeypatch.setattr("torchwick._cli.bench._bandwidth", lambda: 1)
    sizes = "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1
    assert json.loads(command("bench", folder, "--cache-dtype", "q8_0", *sizes, "--json").out)["path"] == "fast"
    assert kept


def test_what_is_refused(models):
    model = tiny_model("Llama", head_dim=48)
    for call in (lambda **options: torchwick.load("nowhere", **options), lambda **o: torchwick.optimize(model, **o)):
        with pytest.raises(ValueError, match=r"cache_dtype takes 'q8_0'.*not 'fp8'"):
            call(cache_dtype="fp8")
    assert model.device.type == "cpu"
    with pytest.raises(ValueError, match="a multiple of 32, and this model's is 48"):
        torchwick.optimize(model, cache_dtype="q8_0")
    assert native.block_format(generate(model, **KEEPING)[CACHE_ARGUMENT].layers[0].keys) is None
    with pytest.warns(torchwick.SlowLoopWarning, match="does not quantise its cache"):
        generate(models[1], num_beams=2, max_new_tokens=1)


@pytest.mark.slow
@pytest.mark.real_checkpoint
def test_a_trained_model_scores_within_half_a_percent(checkpoint):
    chunks = torch.tensor(torchwick.load_tokenizer(checkpoint).encode(TEXT.read_text())[:1024]).view(8, -1)
    expected = perplexity(transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32), chunks)
    actual = perplexity_of_decoding(torchwick.load(checkpoint, torch.float32, cache_dtype="q8_0"), chunks)
    assert 1e-5 < abs(actual / expected - 1) < 0.005
