"""Trains a LoRA adapter on the lines of a text file."""

import argparse
from pathlib import Path

import peft
import torch
import torchwick
import transformers

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("text", type=Path)
parser.add_argument("output", help="the folder for the adapter")
parser.add_argument("--quantize", choices=["q8_0", "q4_0"])
options = parser.parse_args()

model = torchwick.load(options.model, torch.float32, quantize=options.quantize)
tokenizer = torchwick.load_tokenizer(options.model)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
lines = [line for line in options.text.read_text(encoding="utf-8-sig").splitlines() if line]

trainer = transformers.Trainer(
    peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")),
    transformers.TrainingArguments(options.output, per_device_train_batch_size=4, learning_rate=2e-4),
    train_dataset=[tokenizer(line, truncation=True, max_length=512) for line in lines],
    data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
)
trainer.train()
trainer.save_model()
