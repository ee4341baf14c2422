"""The Qwen3-MoE class and its blocks, on one rank."""

import pytest
import torch
import torchwick.vllm
from torchwick.vllm import upgrade_qwen3_moe_blocks_inplace
from vllm.model_executor.models.qwen3_moe import Qwen3MoeSparseMoeBlock

from tests.serving.requests_to import PROMPTS
from tests.support.experts import mixture
from tests.support.helpers import DEVICE, assert_same, stat


class TestTheModel:
    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls):
        return mixture("qwen3", num_hidden_layers=3, mlp_only_layers=[1]).requires_grad_(False)

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, engine, reference):
        with engine(reference) as llm, torch.no_grad():
            yield llm.apply_model(lambda model: model)[0]

    def test_blocks_are_upgraded_once_and_keep_their_weights(self, model):
        assert type(model) is torchwick.vllm.Qwen3MoeForCausalLM
        assert upgrade_qwen3_moe_blocks_inplace(model) == upgrade_qwen3_moe_blocks_inplace(torch.nn.Module()) == 0
        kinds, weights = [type(layer.mlp) for layer in model.model.layers], dict(model.named_parameters())
        for layer in model.model.layers[::2]:
            layer.mlp.__class__ = Qwen3MoeSparseMoeBlock
        assert upgrade_qwen3_moe_blocks_inplace(model) == 2
        assert [type(layer.mlp) for layer in model.model.layers] == kinds
        assert all(weights[name] is parameter for name, parameter in model.named_parameters())

    @pytest.mark.parametrize("shape", [(1,), (9,), (2, 5)])
    def test_a_block_keeps_the_shape(self, model, reference, shape):
        hidden = torch.randn(*shape, 64)
        expected = reference.model.layers[0].mlp(hidden.view(1, -1, 64)).view(hidden.shape)
        assert_same(model.model.layers[0].mlp(hidden.to(DEVICE)), expected, 1e-4)
        assert stat("dispatches") > 0

    def test_shared_experts_are_added_once(self, model, monkeypatch):
        def through(output):
            monkeypatch.setattr(model.model.layers[0].mlp.experts, "forward", lambda **_: output)
            return model.model.layers[0].mlp(fused)

        shared, fused = torch.randn(2, 3, 64)
        assert_same([through(fused), through((None, fused)), through((shared, fused))], [fused, fused, shared + fused])
        for output, message in [
            ((fused,), "tuple of 1"),
            ((shared, fused, fused), "of 3"),
            ((shared, None), "no fused"),
        ]:
            with pytest.raises(ValueError, match=message):
                through(output)

    @pytest.mark.parametrize("embedded", [False, True])
    def test_auxiliary_states_and_the_first_residual(self, model, reference, monkeypatch, embedded):
        def attend(query, key, value):
            heads = (each.unflatten(1, (-1, 16)).transpose(0, 1)[None] for each in (query, key, value))
            output = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
            return output[0].transpose(0, 1).flatten(1)

        for layer in model.model.layers:
            monkeypatch.setattr(layer.self_attn.attn, "forward", attend)
        monkeypatch.setattr(model.model, "aux_hidden_state_layers", (0, 2))
        residuals, tokens = [], torch.tensor(PROMPTS[1], device=DEVICE)
        given = (
            {"input_ids": None, "inputs_embeds": model.embed_input_ids(tokens)} if embedded else {"input_ids": tokens}
        )
        with model.model.layers[0].register_forward_pre_hook(lambda _, inputs: residuals.append(inputs[2].cpu())):
            hidden, auxiliary = model(positions=torch.arange(7, device=DEVICE), **given)
        expected = reference(torch.tensor(PROMPTS[1:2]), output_hidden_states=True).hidden_states
        assert_same([*auxiliary, hidden], [expected[number][0] for number in (0, 2, 3)], 1e-4)
        assert_same(residuals, [torch.zeros(7, 64)])
