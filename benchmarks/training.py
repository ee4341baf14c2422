"""Times training steps beside PyTorch's CUDA on the same GPU, once their first losses agree.

A language model trains LoRA of rank 16 on one sequence, through PEFT, with checkpointing. An image model trains all of
its weights on 32 pictures. Both use bf16 autocast and fused AdamW.

Importing torchwick breaks CUDA's backward pass, and `models` imports it. So each side has a process of its own, and
those two are imported only where they are used.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

IMAGE_MODELS = {"resnet-50": "resnet50", "vit-base": "vit_base_patch16_224"}
_PICTURES = 32
_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj"]
_MOST_LOSS_ERROR = 0.05


@dataclass
class Training:
    model: Any
    device: str
    loss_of: Callable[[Any], torch.Tensor]

    def __post_init__(self) -> None:
        self._backend = getattr(torch, self.device)
        self._optimizer = torch.optim.AdamW([x for x in self.model.parameters() if x.requires_grad], 2e-4, fused=True)

    def step(self) -> torch.Tensor:
        with torch.autocast(self.device, torch.bfloat16):
            loss = self.loss_of(self.model)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def seconds(self, steps: int = 1) -> float:
        """The median."""
        times = []
        for _ in range(steps):
            self._backend.synchronize()
            start = time.perf_counter()
            self.step()
            self._backend.synchronize()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def start(self) -> dict[str, float]:
        """The first two steps. The second has the optimizer's state throughout."""
        start = time.perf_counter()
        figures = {"first loss": self.step().item(), "first step, s": time.perf_counter() - start}
        self._backend.reset_peak_memory_stats()
        figures["second loss"] = self.step().item()
        return figures | {"peak, MiB": self._backend.max_memory_allocated() / 2**20}


def in_own_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def base_model(side: str, source: str | Path, max_memory: str | None = None) -> Any:
    if side == "torchwick":
        import torchwick

        return torchwick.load(source, torch.bfloat16, max_memory=max_memory)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).to("cuda")
    if side == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    return model


def with_lora(model: Any, offloads: bool = False) -> Any:
    """On all linear layers, or on attention's alone in a mixture."""
    model.gradient_checkpointing_enable({"use_reentrant": False}, **({"offload": True} if offloads else {}))
    torch.manual_seed(0)
    modules = _ATTENTION if any(name.endswith("experts") for name, _ in model.named_modules()) else "all-linear"
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules=modules)).train()


def on_text(model: Any, tokens: list[int]) -> Training:
    row = torch.tensor([tokens], device=model.device)
    return Training(model, model.device.type, lambda model: model(row, labels=row, use_cache=False).loss)


def on_pictures(side: str, name: str) -> Training:
    import timm

    torch.manual_seed(0)
    model, pictures = timm.create_model(IMAGE_MODELS[name]).train(), torch.randn(_PICTURES, 3, 224, 224)
    if side == "torchwick":
        import torchwick

        model, device = torchwick.optimize(model), "webgpu"
    else:
        model, device = model.to("cuda"), "cuda"
    pictures, labels = pictures.to(device), torch.arange(_PICTURES, device=device)
    return Training(model, device, lambda model: torch.nn.functional.cross_entropy(model(pictures), labels))


def _measure(side: str, options: argparse.Namespace, folder: Path, tokens: list[int]) -> dict[str, float]:
    if options.model in IMAGE_MODELS:
        training = on_pictures(side, options.model)
    else:
        source = folder / ("model.gguf" if side == "torchwick" and options.quantization else "checkpoint")
        model = base_model(side, source, options.max_memory)
        training = on_text(with_lora(model, options.offload and side == "torchwick"), tokens)
    figures = training.start()
    seconds = training.seconds(options.steps)
    return figures | {"ms": 1000 * seconds} | ({"tok/s": len(tokens) / seconds} if tokens else {})


def main() -> None:
    import models

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", choices=[*models.SHAPES, *IMAGE_MODELS])
    parser.add_argument("--layers", type=int, help="keep only the first ones")
    parser.add_argument("--quantization", choices=models.QUANTIZATIONS, help="peers get those weights in bf16")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=5, help="that are timed")
    parser.add_argument("--max-memory", metavar="SIZE", help="for our weights, such as 8GiB")
    parser.add_argument("--offload", action="store_true", help="keep our checkpoints in host memory")
    parser.add_argument("--peers", choices=["cuda", "liger"], nargs="*", default=["cuda"])
    options = parser.parse_args()
    if options.model in IMAGE_MODELS and (options.quantization or "liger" in options.peers):
        parser.error("--quantization and Liger are for language models")

    with tempfile.TemporaryDirectory() as name:
        folder, tokens = Path(name), []
        if options.model not in IMAGE_MODELS:
            shape, tokens = (
                models.with_layers(options.model, options.layers),
                models.random_tokens(options.tokens)[0].tolist(),
            )
            if options.quantization:
                models.write_gguf(shape, torch.bfloat16, options.quantization, folder / "model.gguf")
            if options.peers or not options.quantization:
                models.random_model(shape, torch.bfloat16, "cpu", options.quantization).save_pretrained(
                    folder / "checkpoint"
                )
        results = {
            side: in_own_process(_measure, side, options, folder, tokens) for side in ("torchwick", *options.peers)
        }
    ours = results["torchwick"]
    for side, theirs in results.items():
        if not abs(ours["first loss"] - theirs["first loss"]) <= _MOST_LOSS_ERROR:
            raise SystemExit(f"our first loss is {ours['first loss']:.3f}, and {side}'s is {theirs['first loss']:.3f}")
    print(f"{'':16}" + "".join(f"{side:>12}" for side in results))
    for label in ours:
        print(f"{label:16}" + "".join(f"{each[label]:12.5g}" for each in results.values()))
    print(f"{'our speed':16}" + "".join(f"{each['ms'] / ours['ms']:11.2f}x" for each in results.values()))


if __name__ == "__main__":
    main()
