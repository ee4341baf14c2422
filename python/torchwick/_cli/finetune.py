"""`torchwick finetune`."""

import argparse
import hashlib
import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from _torchwick_startup import memory

import torchwick
from torchwick import _device
from torchwick._hf.traits import context_length
from torchwick._staging import vacant, writing_file
from torchwick._training import data, fitting
from torchwick._training.trainer import trainer_for
from torchwick._weights.checkpoint import Checkpoint
from torchwick._weights.fitting import bytes_in

# It marks a folder as that of an unfinished run, and holds what resuming must keep.
_RUN_FILE = "finetune.json"
_KEPT_FLAGS = ("model", "dtype", "quantize", "steps", "epochs", "learning_rate", "rank", "max_length")
_USUAL_LENGTH = 2048
# What the weights leave free, unless that is over half of it.
_WORKING_BYTES = 3 * 2**30


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _cut(examples: list[data.Example], length: int, source: str) -> list[data.Example]:
    kept = data.cut_to(length, examples)
    if not kept:
        raise ValueError(
            f"no example of {source} has anything to learn in its first {length} tokens; raise --max-length"
        )
    longer, lost = sum(len(each.tokens) > length for each in examples), len(examples) - len(kept)
    line = f"{source}: {len(examples)} examples, of which {longer} are cut short at {length} tokens"
    _say(line + (f", and {lost} are left out for having nothing to learn" if lost else ""))
    return kept


def _unfinished_run(folder: Path, settings: dict[str, Any]) -> fitting.Choice:
    if not (folder / _RUN_FILE).is_file():
        raise FileNotFoundError(f"{folder} holds no unfinished run to resume")
    stored = json.loads((folder / _RUN_FILE).read_bytes())
    if changed := [name for name, value in settings.items() if stored.get(name) != value]:
        raise ValueError(f"the run in {folder} had another {changed[0].replace('_', ' ')}; resume it as it was started")
    return fitting.Choice(*stored["choice"])


def _checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    numbered = [each for each in folder.glob("checkpoint-*") if each.name.partition("-")[2].isdigit()]
    return sorted(numbered, key=lambda each: int(each.name.partition("-")[2]))


def _adapted(options: argparse.Namespace) -> Any:
    limit = memory.limit_for(_device.current_device(), bytes_in(options.max_memory), _WORKING_BYTES, most_share=0.5)
    dtype = options.dtype and getattr(torch, options.dtype)
    model = torchwick.load(options.model, dtype, quantize=options.quantize, max_memory=limit)
    layers = set(model.get_decoder().modules())
    # By their whole names, which PEFT takes for nothing else, such as a mixture's experts.
    linear = torch.nn.Linear, transformers.Conv1D
    names = [name for name, each in model.named_modules() if each in layers and isinstance(each, linear)]
    transformers.set_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=options.rank, lora_alpha=2 * options.rank, target_modules=names)
    return peft.get_peft_model(model, config).train()


def finetune(options: argparse.Namespace) -> None:
    folder = Path(options.folder).expanduser()
    if not options.resume:
        if (folder / _RUN_FILE).is_file():
            raise FileExistsError(f"{folder} holds an unfinished run; pass --resume, or choose another folder")
        vacant(folder)
    records = {source: data.read(source) for source in filter(None, (options.data, options.eval_data))}
    checkpoint = Checkpoint(options.model)
    if checkpoint.is_adapter:
        raise ValueError(f"{options.model} is an adapter; train on its base, or on the file that `convert` makes of it")
    tokenizer, config = checkpoint.tokenizer(), checkpoint.configs()[0]
    if config.is_encoder_decoder:
        raise ValueError(f"{options.model} is an encoder-decoder model, and only a causal LM can be trained")
    context = context_length(argparse.Namespace(config=config)) or sys.maxsize
    if (options.max_length or 0) > context:
        raise ValueError(f"--max-length is {options.max_length}, and the model's context holds {context}")
    length = options.max_length or min(_USUAL_LENGTH, context)
    cut = {source: _cut(data.examples_of(each, tokenizer), length, source) for source, each in records.items()}
    examples, held_out = cut[options.data], cut.get(options.eval_data, [])
    settings = {name: getattr(options, name) for name in _KEPT_FLAGS}
    settings["set_of_examples"] = hashlib.sha256(json.dumps(examples).encode()).hexdigest()
    choice = _unfinished_run(folder, settings) if options.resume else None

    transformers.logging.set_verbosity_error()
    torchwick.enable_trainer()
    model = _adapted(options)
    if choice is None:
        choice = fitting.choose(model, max(len(each.tokens) for each in examples + held_out))
        vacant(folder).mkdir(parents=True, exist_ok=True)
        with writing_file(folder / _RUN_FILE) as file:
            file.write_text(json.dumps(settings | {"choice": choice}))
    _say(f"Training on {choice}")
    trainer = trainer_for(model, tokenizer, examples, held_out, folder, choice, options)
    # The trainer writes this file last.
    whole = [each for each in _checkpoints_in(folder) if (each / "trainer_state.json").is_file()]
    with trainer.watcher.catching_interrupts():
        trainer.train(resume_from_checkpoint=str(whole[-1]) if whole else None)
    if trainer.state.global_step < trainer.state.max_steps:
        _say(f"Saved step {trainer.state.global_step}. To go on, run the same command with --resume.")
        raise KeyboardInterrupt

    model.save_pretrained(folder)
    for each in _checkpoints_in(folder):
        shutil.rmtree(each)
    (folder / _RUN_FILE).unlink()
    if held_out:
        after = trainer.evaluate()["eval_loss"]
        with model.disable_adapter():
            print(f"The loss on {options.eval_data} went from {trainer.evaluate()['eval_loss']:.3f} to {after:.3f}.")
    print(f"Wrote the adapter. To try it: torchwick chat {shlex.quote(str(folder))}")
