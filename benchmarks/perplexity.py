"""Prints what `quantize`, `cache_dtype` or 8-bit activations cost a trained model in perplexity."""

import argparse
from pathlib import Path
from typing import Any

import torch
import torchwick
from fast_path import following
from torch.nn.functional import cross_entropy
from torchwick._extension import native


@torch.no_grad()
def perplexity(model: Any, chunks: torch.Tensor) -> float:
    losses = [cross_entropy(model(chunk[None].to(model.device)).logits[0, :-1].cpu(), chunk[1:]) for chunk in chunks]
    return torch.stack(losses).mean().exp().item()


def perplexity_of_decoding(model: Any, chunks: torch.Tensor) -> float:
    """On the fast path, a token at a time. Its sampler gives way to one that scores the text's token and chooses it."""
    text = chunks.to(model.device)
    losses = torch.zeros(chunks.shape, device=model.device)

    def score(logits: torch.Tensor, slots: torch.Tensor) -> None:
        losses.scatter_(1, slots, -logits.log_softmax(-1).gather(1, text.gather(1, slots)))

    options = {"max_new_tokens": text.shape[1] - 1, "eos_token_id": None}
    with following(text, slice(0, text.shape[1]), score):
        decoded = model.generate(text[:, :1], attention_mask=torch.ones_like(text[:, :1]), **options)
    if not decoded.equal(text):
        raise RuntimeError("the model did not take the fast path")
    return losses[:, 1:].mean().exp().item()


def perplexities_by_activations(source: str, chunks: torch.Tensor) -> dict[str, float]:
    """For a model with quantised weights. A batch of up to 20 rows rounds the activations of every matmul."""
    figures = {}
    for label, variables in (("16 bits", {"TORCHWICK_SAFE": "activations"}), ("8 bits", {})):
        native.configure(variables)
        figures[label] = perplexity_of_decoding(torchwick.load(source, torch.bfloat16), chunks)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens each")
    parser.add_argument("--device", default="webgpu", help="cpu scores the same weights, expanded")
    parser.add_argument("--cache", action="store_true", help="vary cache_dtype, and score by decoding on the device")
    parser.add_argument("--activations", action="store_true", help="vary those of a quantised file, in the same way")
    options = parser.parse_args()

    tokens = torchwick.load_tokenizer(options.model).encode(options.text.read_text(encoding="utf-8"))
    chunks = torch.tensor(tokens).unfold(0, 512, 512)[: options.chunks]
    if options.activations:
        for label, figure in perplexities_by_activations(options.model, chunks).items():
            print(f"{label:8}{figure:9.3f}")
        return
    for setting in (None, "q8_0") if options.cache else (None, "q8_0", "q6_k", "q4_k", "q4_0"):
        if options.cache:
            figure = perplexity_of_decoding(torchwick.load(options.model, torch.bfloat16, cache_dtype=setting), chunks)
        else:
            figure = perplexity(
                torchwick.load(options.model, torch.float32, quantize=setting).to(options.device), chunks
            )
        print(f"{setting or 'none':6}{figure:9.3f}", flush=True)


if __name__ == "__main__":
    main()
