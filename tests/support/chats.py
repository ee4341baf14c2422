"""Checkpoints that chat, and what the command line prints for them."""

import transformers
from PIL import Image, ImageDraw

from tests.support.checkpoints_on_disk import byte_tokenizer
from tests.support.families import vision_model

# As Qwen's does, it opens a reply with thinking, and leaves that out of earlier turns.
THINKING = "{% for message in messages %}{{ message.role[0] }}:{{ message.content[-5:] }};{% endfor %}a:<think>"
SEEING = (
    "{% for message in messages %}{{ message.role[0] }}:{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{{ PLACEHOLDER if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %};{% endfor %}{% if add_generation_prompt %}a:<think>{% endif %}"
)


def speaking_ascii(model):
    model.lm_head.weight.data[94:] = 0
    return model


def replies_in(output):
    return [line for line in output.out.replace("\n> ", "\n").split("\n") if line]


def saved_with_processor(folder, name, model=None):
    if name == "gemma-3":
        roles = {"image_token": "<soft>", "boi_token": "<start>", "eoi_token": "<end>"}
        template, ids = SEEING.replace("PLACEHOLDER", "'<start>'"), {"image_token_index": 256}
        tokenizer = byte_tokenizer(*roles.values(), template=template, extra_special_tokens=roles)
        images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
        processor = transformers.Gemma3Processor(images, tokenizer, chat_template=template, image_seq_length=4)
    else:
        specials = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
        template = SEEING.replace("PLACEHOLDER", "'<|vision_start|><|image_pad|><|vision_end|>'")
        ids = {f"{kind}_token_id": 256 + n for n, kind in enumerate(["image", "video", "vision_start", "vision_end"])}
        tokenizer = byte_tokenizer(*specials, template=template)
        images = transformers.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024})
        videos = transformers.Qwen3VLVideoProcessor()
        processor = transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=template)
    model = speaking_ascii(model or vision_model(name, vocab_size=260))
    model.config.update(ids)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def drawn(path, colour, size=(32, 16)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).ellipse([size[0] // 8, size[1] // 8, size[0] * 7 // 8, size[1] * 7 // 8], fill=colour)
    image.save(path)
    return path
