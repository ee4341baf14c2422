"""TRL's trainer, as `torchwick finetune` runs it."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl
from _torchwick_startup.memory import readable
from tqdm import tqdm
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from torchwick import _device
from torchwick._training import fitting
from torchwick._training.data import Example

_SECONDS_BETWEEN_CHECKPOINTS = 600
_WARM_UP_SHARE = 0.05


class Watcher(transformers.TrainerCallback):
    """Shows progress, and has a checkpoint saved now and then, and on Ctrl-C."""

    def __init__(self) -> None:
        self.is_interrupted, self.tokens = False, 0
        self._started = self._saved = time.monotonic()

    @contextlib.contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """A second Ctrl-C stops at once."""

        def note(*_: Any) -> None:
            self.is_interrupted = True
            signal.signal(signal.SIGINT, usual)

        usual = signal.signal(signal.SIGINT, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training", unit="step")
        self._started = time.monotonic()
        _device.reset_peak_memory_stats()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.is_interrupted or time.monotonic() - self._saved > _SECONDS_BETWEEN_CHECKPOINTS:
            control.should_save, self._saved = True, time.monotonic()
            control.should_training_stop |= self.is_interrupted

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            if not math.isfinite(logs["loss"]):
                raise RuntimeError("the loss is not finite; use a lower --learning-rate, or --dtype bfloat16")
            rate, memory = self.tokens / (time.monotonic() - self._started), readable(_device.max_memory_allocated())
            self._bar.set_postfix_str(f"loss {logs['loss']:.3f}, {rate:.0f} tokens/s, {memory}", refresh=False)
            self._bar.update(state.global_step - self._bar.n)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()


class Trainer(trl.SFTTrainer):  # type: ignore[misc]
    watcher: Watcher

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """The model's own loss is fused with its output layer. TRL's holds large tiles of logits, for its metrics."""
        # Padding on the right is hidden by the causal mask already, and a mask's memory is the square of the length.
        mask = inputs.pop("attention_mask")
        self.watcher.tokens += int(mask.sum()) if model.training else 0
        return transformers.Trainer.compute_loss(self, model, inputs | {"use_cache": False}, *args, **kwargs)


def _dataset_of(examples: list[Example]) -> Any:
    return datasets.Dataset.from_dict(
        {"input_ids": [each.tokens for each in examples], "labels": [each.labels for each in examples]}
    )


def trainer_for(
    model: Any,
    tokenizer: Any,
    examples: list[Example],
    held_out: list[Example],
    folder: Path,
    choice: fitting.Choice,
    options: Any,
) -> Trainer:
    steps = options.steps or math.ceil((options.epochs or 1) * math.ceil(len(examples) / fitting.EXAMPLES))
    # transformers has renamed it.
    checkpointing = (
        f"{'activation' if hasattr(trl.SFTConfig, 'activation_checkpointing') else 'gradient'}_checkpointing"
    )
    settings = trl.SFTConfig(
        output_dir=str(folder),
        max_steps=steps,
        learning_rate=options.learning_rate,
        warmup_steps=int(_WARM_UP_SHARE * steps),
        per_device_train_batch_size=choice.batch,
        per_device_eval_batch_size=choice.batch,
        gradient_accumulation_steps=fitting.EXAMPLES // choice.batch,
        bf16=model.dtype == torch.bfloat16,
        fp16=model.dtype == torch.float16,
        optim="adamw_torch_fused",
        # The examples have been cut, and the model's checkpointing has been set.
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        **{checkpointing: False},
        prediction_loss_only=True,
        save_strategy="no",
        save_total_limit=1,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        dataloader_pin_memory=False,
        report_to="none",
    )
    data = {"train_dataset": _dataset_of(examples), "eval_dataset": _dataset_of(held_out) if held_out else None}
    trainer = Trainer(
        model, settings, DataCollatorForLanguageModeling(pad_token_id=0), processing_class=tokenizer, **data
    )
    trainer.watcher = Watcher()
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(trainer.watcher)
    fitting.set_checkpointing(model.get_base_model(), choice.checkpoints, choice.offloads)
    return trainer
