"""Trains LoRA on one checkpoint here and on CUDA, from one start and on the same batches, and compares the losses."""

import argparse
from pathlib import Path

import torch
import transformers
from training import Training, base_model, in_own_process, with_lora

_STEPS, _BATCH, _LENGTH = 100, 4, 256


def curve(side: str, source: str) -> list[float]:
    """The text is this project's manual."""
    text = "\n".join(page.read_text("utf-8") for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(source)(text).input_ids)
    rows = tokens[: len(tokens) // _LENGTH * _LENGTH].view(-1, _LENGTH)
    order = torch.randint(len(rows), (_STEPS, _BATCH), generator=torch.Generator().manual_seed(0))
    model = with_lora(base_model(side, source))
    batches = iter(rows[order].to(model.device))
    training = Training(
        model, model.device.type, lambda model: model(x := next(batches), labels=x, use_cache=False).loss
    )
    return [training.step().item() for _ in range(_STEPS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().source
    losses = {side: torch.tensor(in_own_process(curve, side, source)) for side in ("torchwick", "cuda")}
    for side, each in losses.items():
        print(f"{side:10}", *(f"{part.mean():.3f}" for part in each.split(10)), "(means of ten steps)")
    gaps = (losses["torchwick"] - losses["cuda"]).abs()
    print(f"A step's losses differ by {gaps.mean():.4f} on average, and by {gaps.max():.4f} at most.")


if __name__ == "__main__":
    main()
