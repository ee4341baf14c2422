"""Measures a step of LoRA fine-tuning."""

import torch
from models import random_tokens
from setups import PREFILL, PROMPT, Figures, Setup

_ROWS = 4


def lora_step(setup: Setup) -> Figures:
    """Eager, with AdamW and rank 8 on every linear layer. Both sides start alike, so their losses should stay alike."""
    import peft

    model = setup.model()
    figures = setup.check(model(random_tokens(PROMPT).to(setup.device)).logits[:, -1], PROMPT)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 2e-4)
    tokens, losses = random_tokens(_ROWS * PREFILL).view(_ROWS, PREFILL).to(setup.device), []

    @torch.enable_grad()
    def step() -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    step()
    seconds = setup.warm_seconds(step)
    return figures | {"loss after five steps": losses[5], "ms": 1000 * seconds}
