"""Speculative decoding with a random EAGLE-3 head, against that head written out in plain torch."""

import pytest
import safetensors.torch
import torch
import transformers
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from tests.serving.requests_to import PROMPTS, answers, ask, greedy, prompts
from tests.support.experts import mixture
from tests.support.helpers import stat

# So few that a random head is often right.
ALLOWED = [10, 20, 30]


@pytest.fixture(scope="module")
def target():
    return mixture("qwen3", num_hidden_layers=3).requires_grad_(False)


@pytest.fixture(scope="module")
def head(target):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 64}
    config = transformers.LlamaConfig(vocab_size=211, num_hidden_layers=1, max_position_embeddings=100, **sizes)
    config.update({"architectures": ["LlamaForCausalLMEagle3"], "eagle_aux_hidden_state_layer_ids": [0, 1, 2]})
    config.draft_vocab_size = len(ALLOWED)
    shapes = {"q_proj": (64, 128), "k_proj": (32, 128), "v_proj": (32, 128), "o_proj": (64, 64)}
    weights = {f"midlayer.self_attn.{name}.weight": 0.2 * torch.randn(shape) for name, shape in shapes.items()}
    weights |= {f"midlayer.mlp.{name}_proj.weight": torch.zeros(64, 64) for name in ("gate", "up", "down")}
    for name in ("norm", "midlayer.hidden_norm", "midlayer.input_layernorm", "midlayer.post_attention_layernorm"):
        weights[f"{name}.weight"] = torch.ones(64)
    weights |= {"fc.weight": 0.1 * torch.randn(64, 192), "lm_head.weight": torch.randn(len(ALLOWED), 64)}
    return config, weights | {"d2t": torch.tensor(ALLOWED) - torch.arange(len(ALLOWED))}


@pytest.fixture(scope="module")
def llm(engine, target, head, tmp_path_factory):
    head[0].save_pretrained(folder := tmp_path_factory.mktemp("head"))
    safetensors.torch.save_file(head[1], folder / "model.safetensors")
    speculation = {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}
    with engine(target, speculative_config=speculation, max_num_batched_tokens=32, disable_log_stats=False) as llm:
        yield llm


def drafts_after(tokens, target, config, weights):
    states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[:3]
    features, tokens = linear(torch.cat(states, -1), weights["fc.weight"]), tokens[1:]
    for _ in range(3):
        both = torch.cat(
            [rms_norm(x, [64], eps=1e-6) for x in (target.model.embed_tokens(torch.tensor([tokens])), features)], -1
        )
        query, key, value = (
            linear(both, weights[f"midlayer.self_attn.{name}_proj.weight"]).unflatten(2, (-1, 16)).transpose(1, 2)
            for name in "qkv"
        )
        query, key = apply_rotary_pos_emb(
            query, key, *LlamaRotaryEmbedding(config)(both, torch.arange(len(tokens))[None])
        )
        attended = scaled_dot_product_attention(query[:, :, -1:], key, value, enable_gqa=True).reshape(1, 1, 64)
        last = features[:, -1:] + linear(attended, weights["midlayer.self_attn.o_proj.weight"])
        tokens, features = (
            [*tokens, ALLOWED[linear(last, weights["lm_head.weight"]).argmax()]],
            torch.cat([features, last], 1),
        )
    return tokens[-3:]


def test_drafts_are_the_heads_own_and_change_no_output(llm, target, head, proposals):
    expected = greedy(target, PROMPTS, 20, prefix_allowed_tokens_fn=lambda *_: ALLOWED)
    assert answers(llm, PROMPTS, max_tokens=20, allowed_token_ids=ALLOWED) == expected
    assert len(proposals) > 20
    assert [drafts for _, drafts in proposals] == [drafts_after(tokens, target, *head) for tokens, _ in proposals]
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    assert 0 < counts["vllm:spec_decode_num_accepted_tokens"] < counts["vllm:spec_decode_num_draft_tokens"]
    assert stat("shaders_compiled") == stat("plans_compiled") == 0


def test_penalties_and_logprobs_follow_the_accepted_drafts(llm, target):
    results = ask(llm, PROMPTS, max_tokens=20, allowed_token_ids=ALLOWED, frequency_penalty=0.5, logprobs=0)
    for prompt, (choice,) in zip(PROMPTS, (result.outputs for result in results), strict=True):
        logits = target(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
        for number, (token, scores) in enumerate(zip(choice.token_ids, logits, strict=True)):
            assert token == max(ALLOWED, key=lambda n: scores[n] - 0.5 * choice.token_ids[:number].count(n))
            assert choice.logprobs[number][token].logprob == pytest.approx(
                scores.log_softmax(0)[token].item(), abs=1e-4
            )


def test_requests_go_on_past_the_heads_context_to_the_targets(llm, target):
    given = prompts(90, 110)
    assert answers(llm, given, max_tokens=18) == greedy(target, given, 18)
