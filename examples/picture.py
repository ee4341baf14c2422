"""Draws a picture with a diffusers pipeline."""

import argparse

import diffusers
import torch
import torchwick

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a hub name or a folder, such as Tongyi-MAI/Z-Image-Turbo")
parser.add_argument("prompt")
parser.add_argument("output", help="the picture's file")
parser.add_argument("--quantize", choices=["q8_0", "q6_k", "q4_k", "q4_0"])
parser.add_argument("--size", type=int, default=1024)
parser.add_argument("--steps", type=int, default=9)
parser.add_argument("--guidance", type=float, default=0.0, help="0 suits distilled models")
options = parser.parse_args()

pipe = diffusers.DiffusionPipeline.from_pretrained(options.model, dtype=torch.bfloat16)
torchwick.optimize(pipe, quantize=options.quantize)
settings = {"height": options.size, "width": options.size, "num_inference_steps": options.steps}
pipe(options.prompt, guidance_scale=options.guidance, **settings).images[0].save(options.output)
