import copy

import pytest
import torch
import transformers

from tests.support.helpers import DEVICE, FAMILIES, assert_same, fuses_whole_layers, stat, tiny_model

PROMPTS = torch.tensor([[0, 0, 5, 17, 101, 42, 9], [8, 3, 77, 21, 200, 6, 54]])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def generate(model, prompts=PROMPTS, **options):
    prompts = prompts.to(model.device)
    return model.generate(prompts, attention_mask=(prompts != 0).long(), max_new_tokens=6, **options).cpu()


def compile_forward(model, **options):
    model.forward = torch.compile(model.forward, backend="webgpu", fullgraph=True, **options)
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_eager_generation_matches_the_cpu(family, attention):
    model = tiny_model(family, attn_implementation=attention)
    logits, tokens = model(PROMPTS).logits, generate(model)
    model.to(DEVICE)
    assert_same(model(PROMPTS.to(DEVICE)).logits, logits, 1e-4)
    assert generate(model).equal(tokens)
    assert stat("dispatches") > 0


@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize(("family", "cache"), [*((family, "static") for family in FAMILIES), ("Qwen2", "dynamic")])
@pytest.mark.slow_except("Qwen3-static", "Qwen2-dynamic")
def test_compiled_generation_matches_the_cpu(family, cache):
    model = tiny_model(family)
    tokens = generate(model)
    assert generate(compile_forward(model.to(DEVICE)), cache_implementation=cache).equal(tokens)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow_except("*-Qwen3")
def test_16_bit_error_is_at_most_twice_pytorchs(family, dtype):
    narrow = tiny_model(family, dtype)
    exact = copy.deepcopy(narrow).float()(PROMPTS).logits

    def error(model, device):
        return (model(PROMPTS.to(device)).logits.cpu().float() - exact).abs().mean()

    allowed = 2 * error(narrow, "cpu")
    assert error(narrow.to(DEVICE), DEVICE) <= allowed
    assert error(compile_forward(narrow), DEVICE) <= allowed


def decode_step_dispatches(family, layers, dtype, capacity):
    model = tiny_model(family, dtype, num_hidden_layers=layers)
    expected = model(PROMPTS[1:]).logits[:, -1:]
    cache = transformers.StaticCache(model.config, max_cache_len=capacity)
    prompt = PROMPTS[1:].to(DEVICE)
    model.to(DEVICE)(prompt[:, :-1], past_key_values=cache)
    before = stat("dispatches")
    logits = compile_forward(model, dynamic=False)(prompt[:, -1:], past_key_values=cache).logits
    dispatches = stat("dispatches") - before
    assert_same(logits, expected, 1e-4 if dtype == torch.float32 else 0.1)
    return dispatches


@pytest.mark.usefixtures("gpu_kernels")
@pytest.mark.parametrize(
    ("family", "dtype", "capacity"), [("Qwen2", torch.float32, 32), ("Qwen3", torch.bfloat16, 1024)]
)
def test_a_compiled_decode_step_takes_at_most_seven_dispatches_a_layer(family, dtype, capacity):
    if not fuses_whole_layers():
        pytest.skip("needs more than 8 bindings")
    one, three = (decode_step_dispatches(family, layers, dtype, capacity) for layers in (1, 3))
    # Dawn binds 16 buffers, too few for per-head norms beside a mask and its bounds.
    assert 0 < three - one <= 2 * (7 if torch.webgpu.get_device_properties().max_storage_buffers > 16 else 8)


def test_dynamic_shapes_compile_once():
    model = tiny_model("Qwen3")
    batches = [torch.randint(211, shape) for shape in [(2, 5), (3, 9), (5, 40)]]
    expected = [model(batch).logits for batch in batches]
    compiled = torch.compile(model.to(DEVICE), backend="webgpu", fullgraph=True, dynamic=True)
    assert_same(compiled(batches[0].to(DEVICE)).logits, expected[0], 1e-4)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same([compiled(batch.to(DEVICE)).logits for batch in batches], expected, 1e-4)


def test_sampling_follows_the_seed():
    model = tiny_model("Qwen2").to(DEVICE)

    def sample(seed):
        torch.manual_seed(seed)
        return generate(model, do_sample=True, top_k=40, top_p=0.9, temperature=1.5, repetition_penalty=1.1)

    assert sample(1).equal(sample(1))
    assert not sample(1).equal(sample(2))


def test_beam_search_matches_the_cpu():
    model = tiny_model("Llama")
    tokens = generate(model, num_beams=3)
    assert generate(model.to(DEVICE), num_beams=3).equal(tokens)


def test_tied_weights_survive_moving_saving_and_loading(tmp_path):
    model = tiny_model("Qwen2", tie_word_embeddings=True)
    expected = model(PROMPTS).logits
    model.to(DEVICE)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
    assert {tensor.device.type for tensor in (*loaded.parameters(), *loaded.buffers())} == {DEVICE}
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert_same(loaded(PROMPTS.to(DEVICE)).logits, expected, 1e-4)
    assert loaded.cpu().lm_head.weight is loaded.model.embed_tokens.weight
