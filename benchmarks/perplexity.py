"""Prints what each setting of `quantize` costs a trained model in perplexity."""

import argparse
from pathlib import Path

import torch
import torchwick


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens each")
    parser.add_argument("--device", default="webgpu", help="cpu scores the same weights, expanded")
    options = parser.parse_args()

    tokens = torchwick.load_tokenizer(options.model).encode(options.text.read_text(encoding="utf-8"))
    chunks = torch.tensor(tokens).unfold(0, 512, 512)[: options.chunks, None].to(options.device)
    for quantize in (None, "q8_0", "q6_k", "q4_k", "q4_0"):
        model = torchwick.load(options.model, torch.float32, quantize=quantize).to(options.device)
        with torch.no_grad():
            losses = [
                torch.nn.functional.cross_entropy(model(chunk).logits[0, :-1].cpu(), chunk[0, 1:].cpu())
                for chunk in chunks
            ]
        print(f"{quantize or 'none':6}{torch.stack(losses).mean().exp():9.3f}", flush=True)
        del model


if __name__ == "__main__":
    main()
