"""Streams a chat model's reply from the GPU."""

import argparse
import sys

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch
import torchwick  # noqa: F401 - needed only beside CUDA or MPS.

STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "In two sentences, why is the sky blue?"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub name or a folder")
name = parser.parse_args().model
try:
    AutoConfig.from_pretrained(name)
except OSError:
    print(f"The hub does not serve {name} here, so this demo uses {STAND_IN}.", file=sys.stderr)
    name = STAND_IN

tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, device_map="webgpu")
model.forward = torch.compile(model.forward, backend="webgpu", fullgraph=True)
prompt = tokenizer.apply_chat_template([{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt")
print(f"> {QUESTION}")
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**prompt.to("webgpu"), max_new_tokens=64, cache_implementation="static", streamer=streamer)
