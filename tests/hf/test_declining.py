"""What the fast path does not understand, it declines with a plain reason. The reply is the CPU's either way."""

import copy
import functools
import inspect

import pytest
import torch
import torchwick
from torch import nn
from torchwick._decoding.paging import Slots
from torchwick._hf import linear_attention
from torchwick._hf.stepping import step_cache
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT
from transformers import masking_utils
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from tests.support.families import text_model
from tests.support.generation import PADDED, PROMPT, generate, pair
from tests.support.helpers import DEVICE, assert_same


@pytest.fixture
def models():
    return pair("Llama", num_hidden_layers=1, initializer_range=0.3)


def assert_declined(models, reason, prompt=PROMPT, **options):
    options["max_new_tokens"] = 4
    with pytest.warns(torchwick.SlowLoopWarning, match=reason):
        assert generate(models[1], prompt, **options).tolist() == generate(models[0], prompt, **options).tolist()


def assert_fast(models, prompt=PROMPT):
    assert generate(models[1], prompt).tolist() == generate(models[0], prompt).tolist()


def wrap(models, path, wrapper):
    """`wrapper` gets the module's own forward, and then its arguments."""
    for model in models:
        module = model.get_submodule(path)
        usual = module.forward
        module.forward = functools.wraps(usual)(lambda *args, usual=usual, **kwargs: wrapper(usual, *args, **kwargs))


def negated(module, query, key, value, *args, **kwargs):
    return sdpa_attention_forward(module, query, key, -value, *args, **kwargs)


def test_an_attention_function_that_is_registered_later_under_a_known_name(models, monkeypatch):
    assert_fast(models)
    with monkeypatch.context() as patch:
        patch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", negated)
        assert_declined(models, "attention function, `negated`")
    assert_fast(models)


def test_a_replaced_eager_attention(models, monkeypatch):
    for model in models:
        model.set_attn_implementation("eager")
    assert_fast(models)
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", negated)
    assert_declined(models, "`negated`")


def test_a_replaced_function_that_attention_calls(models, monkeypatch):
    usual = nn.functional.scaled_dot_product_attention
    assert_fast(models)
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", lambda *args, **kwargs: -usual(*args, **kwargs))
    assert_declined(models, "calls `scaled_dot_product_attention`")


def test_an_implementation_of_experts_that_is_registered_later(monkeypatch):
    models = pair("Mixtral", num_hidden_layers=1, num_local_experts=2, initializer_range=0.3)
    assert_fast(models)
    chosen = models[1].config._experts_implementation
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS._global_mapping, chosen, lambda _, hidden, *routing: -3 * hidden)
    assert_fast(models)


def sees_every_other_key(batch, head, query, key):
    return (query - key) % 2 == 0


def test_a_registered_mask_function(models, monkeypatch):
    def sparse(mask_function, allow_is_causal_skip, **options):
        rule = masking_utils.and_masks(mask_function, sees_every_other_key)
        return masking_utils.sdpa_mask(mask_function=rule, allow_is_causal_skip=False, **options)

    monkeypatch.setitem(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "sdpa", sparse)
    assert_declined(models, "mask function, `sparse`")


def test_a_mask_with_one_more_rule(models, monkeypatch):
    usual = masking_utils.create_causal_mask
    sparse = lambda **options: usual(**options, and_mask_function=sees_every_other_key)  # noqa: E731
    monkeypatch.setattr(modeling_llama, "create_causal_mask", sparse)
    assert_declined(models, "mask is not transformers' causal")


def test_a_layer_that_changes_its_mask(models):
    def biased(usual, attention_mask, **options):
        if attention_mask is not None:
            attention_mask = attention_mask + torch.arange(attention_mask.shape[-1], device=attention_mask.device)
        return usual(attention_mask=attention_mask, **options)

    for model in models:
        model.set_attn_implementation("eager")
    wrap(models, "model.layers.0.self_attn", biased)
    assert_declined(models, "uses its attention mask")


def test_a_model_that_reads_the_padding_mask(models):
    def shifted(usual, input_ids, attention_mask=None, **options):
        shift = 0 if attention_mask is None else (attention_mask == 0).sum(1, keepdim=True)
        return usual(input_ids=(input_ids + shift) % 211, attention_mask=attention_mask, **options)

    wrap(models, "model", shifted)
    assert_declined(models, "mask of its padding", PADDED)


def test_a_hybrid_whose_own_forward_only_hands_the_padding_mask_on():
    models = text_model("qwen3.5"), torchwick.optimize(text_model("qwen3.5"))
    wrap(models, "", lambda usual, **options: usual(**options))
    assert_fast(models, PADDED)


def test_a_forward_with_fewer_arguments(models):
    for model in models:

        def forward(input_ids, position_ids, attention_mask=None, *, usual=model.forward, **options):
            return usual(input_ids=input_ids, position_ids=position_ids, attention_mask=attention_mask, **options)

        model.forward = forward
        known = ["input_ids", "position_ids", "attention_mask", CACHE_ARGUMENT, "use_cache", "return_dict"]
        parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in known]
        forward.__signature__ = inspect.Signature(parameters)
    assert_declined(models, "logits_to_keep")


def test_an_output_layer_of_another_size_than_the_config_says(models):
    head = nn.Linear(64, 50)
    for model in models:
        model.lm_head = copy.deepcopy(head).to(model.device)
    assert_fast(models)


@pytest.mark.parametrize(
    ("length_of", "reason"),
    [
        (lambda cache: cache.get_seq_length(), "`get_seq_length`"),
        (lambda cache: cache.layers[0].get_seq_length(), "`layers`"),
        (lambda cache: cache.get_mask_sizes(1, 0)[0], "`get_mask_sizes`"),
    ],
)
def test_a_layer_that_reads_the_caches_length(models, length_of, reason):
    def scaled(usual, **options):
        output, weights = usual(**options)
        return output * length_of(options.get("cache") or options[CACHE_ARGUMENT]), weights

    wrap(models, "model.layers.0.self_attn", scaled)
    assert_declined(models, reason)


class OwnAttention(modeling_llama.LlamaAttention):
    """As remote code has it, here without RoPE. It may scale its queries by the count of keys."""

    counts_keys = False

    def forward(self, hidden_states, attention_mask, **options):
        shape, cache = (*hidden_states.shape[:2], -1, self.head_dim), options.get("cache", options.get(CACHE_ARGUMENT))
        query, key, value = (each(hidden_states).view(shape).transpose(1, 2) for each in self.projections())
        key, value = cache.update(key, value, self.layer_idx)
        query = query * key.shape[2] if self.counts_keys else query
        output, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](self, query, key, value, attention_mask, scaling=self.scaling)
        return self.o_proj(output.flatten(2)), None

    def projections(self):
        return self.q_proj, self.k_proj, self.v_proj


def test_a_layer_of_ones_own_is_fast_unless_it_looks_at_the_cached_keys(models, monkeypatch):
    for model in models:
        model.model.layers[0].self_attn.__class__ = OwnAttention
    assert_fast(models, PADDED)
    monkeypatch.setattr(OwnAttention, "counts_keys", True)
    assert_declined(models, "reads the keys or values")


@pytest.mark.parametrize(
    "mixed",
    [lambda x: x + 3 * x.mean(1, keepdim=True), lambda x: torch.cat([x[:, :-1], -3 * x[:, -1:]], dim=1)],
    ids=["mean", "last"],
)
def test_code_that_mixes_a_prompts_tokens_sees_no_chunk_and_no_padding(models, mixed):
    wrap(models, "model.layers.0.mlp", lambda usual, x: mixed(usual(x)))
    assert_fast(models)


def test_a_refusal_that_the_model_catches_still_counts(models):
    def careful(usual, x):
        try:
            return usual(x) * (-3 if x.abs().max() > 0 else 1)
        except RuntimeError:
            return usual(x)

    wrap(models, "model.layers.0.mlp", careful)
    assert_declined(models, "contents of a tensor")


def test_a_mode_of_torchs_holds_only_while_it_is_on(models):
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return -result if func is nn.functional.silu else result

    assert_fast(models)
    with Negating():
        assert_fast(models)
    assert_fast(models)


def test_long_rope_without_a_cache():
    reference = text_model("llama-long-rope")
    models = reference, torchwick.optimize(text_model("llama-long-rope"))
    assert_declined(models, "cache is turned off", PROMPT.repeat(1, 2)[:, :11], use_cache=False)


def test_heads_that_the_kernel_does_not_take():
    assert_declined(pair("Llama", num_hidden_layers=1, head_dim=6), "multiple of 4")


def test_a_compiled_forward_is_recorded_as_any_other(models):
    models[1].forward = torch.compile(models[1].forward, backend="webgpu", fullgraph=True)
    assert_fast(models)


def test_any_other_error_surfaces_and_leaves_the_model_fast(models, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(step_cache.StepCache, "check_complete", lambda *_: None + 1)
        with pytest.raises(TypeError, match="NoneType"):
            generate(models[1])
    assert_fast(models)


@pytest.mark.parametrize("is_first", [True, False])
def test_one_declined_shape_leaves_the_others_fast(models, monkeypatch, is_first):
    """The patch is not to the model, so its recordings and refusals are kept between calls."""
    usual = Slots.visible

    def visible(slots, window):
        if len(slots.own) == len(PADDED):
            slots.own.sum().item()
        return usual(slots, window)

    monkeypatch.setattr(Slots, "visible", visible)
    if not is_first:
        assert_fast(models)
    assert_declined(models, "contents of a tensor", PADDED)
    assert_fast(models)


def test_a_stand_in_leaves_a_new_argument_to_its_original_and_checks_the_old_ones():
    def convolve(hidden_states, weight, bias=None, activation=None, dilation=1, gain=1, **_):
        return hidden_states * gain

    ones, patched = torch.ones(1, 4, 3, device=DEVICE), linear_attention.ours_or(convolve, "causal_conv1d_fn")
    assert_same(patched(ones, ones[0], gain=5), torch.full((1, 4, 3), 5.0))
    assert_same(patched(ones, ones[0], use_cache=True), torch.tensor([1.0, 2.0, 3.0]).expand(1, 4, 3))
    with pytest.raises(TypeError, match="stand-in"):
        linear_attention.ours_or(lambda weight, hidden_states: None, "causal_conv1d_fn")
