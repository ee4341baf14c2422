"""Trains LoRA on one checkpoint here and on CUDA, from one start and on the same batches, and compares the losses."""

import argparse
import copy
from pathlib import Path

import torch
import torchwick
from training import Training, with_lora

_BATCH, _LENGTH = 4, 256


def curves(source: str, steps: int = 100, peer: str = "cuda") -> torch.Tensor:
    """Ours, and the peer's. The text is this project's manual. The peer has quantised weights expanded to bf16."""
    text = "\n".join(page.read_text("utf-8") for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    tokens = torch.tensor(torchwick.load_tokenizer(source)(text).input_ids)
    rows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    order = torch.randint(len(rows), (steps, _BATCH), generator=torch.Generator().manual_seed(0))
    ours = torchwick.load(source, torch.bfloat16)

    def train(model: torch.nn.Module, device: str) -> torch.Tensor:
        batches = iter(rows[order].to(device))
        training = Training(
            with_lora(model), device, lambda model: model(x := next(batches), labels=x, use_cache=False).loss
        )
        return torch.stack([training.step() for _ in range(steps)]).cpu()

    theirs = train(copy.deepcopy(ours).cpu().to(peer), peer)
    return torch.stack([train(ours, "webgpu"), theirs])


def report(losses: torch.Tensor) -> None:
    for name, each in zip(("torchwick", "cuda"), losses, strict=True):
        print(f"{name:10}", *(f"{part.mean():.3f}" for part in each.split(10)), "(means of ten steps)")
    gaps = (losses[0] - losses[1]).abs()
    print(f"A step's losses differ by {gaps.mean():.4f} on average, and by {gaps.max():.4f} at most.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    report(curves(parser.parse_args().source))
