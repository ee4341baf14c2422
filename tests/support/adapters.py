"""Tiny models with PEFT adapters."""

import pytest
import torch

peft = pytest.importorskip("peft")
TOKENS = torch.arange(3, 14)[None]
TRAINED_TOKENS = [4, 9]


def lora(*targets, **settings):
    return peft.LoraConfig(target_modules=list(targets or ["q_proj", "up_proj"]), r=4, **settings)


def adapted(model, *configs):
    """With random weights in every adapter. They are named "0", "1" and so on, and the first is active."""
    model = peft.get_peft_model(model, configs[0], adapter_name="0")
    for number, config in enumerate(configs[1:], 1):
        model.add_adapter(str(number), config)
    marks = "lora_", "modules_to_save", "trainable_tokens_delta", "ia3_l", "ln_tuning"
    for name, parameter in model.named_parameters():
        if any(mark in name for mark in marks):
            parameter.data += 0.1 * torch.randn(parameter.shape).to(parameter)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS.to(model.device)).logits.cpu()


KINDS = {
    "an embedding's": (lambda: lora("embed_tokens"), True),
    "one for both": (lambda: lora("embed_tokens", ensure_weight_tying=True), True),
    "one copy for both": (lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), False),
    "an output's": (lambda: lora("lm_head"), True),
    "a copy of the embedding": (lambda: lora(modules_to_save=["embed_tokens"]), True),
    "a copy of the output": (lambda: lora(modules_to_save=["lm_head"]), True),
    "a copy of a whole block": (lambda: lora("q_proj", modules_to_save=["mlp"]), False),
    "trainable tokens": (lambda: lora(trainable_token_indices=TRAINED_TOKENS), True),
    "trainable tokens alone": (lambda: peft.TrainableTokensConfig(token_indices=TRAINED_TOKENS), True),
    "DoRA": (lambda: lora(use_dora=True), False),
    "IA3": (lambda: peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"]), False),
    "tuned norms": (lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]), False),
}
