"""Chat requests with pictures, and the tokens that they should get."""

import torch
import transformers
from PIL import Image

from tests.serving.requests_to import data_url

AS_INPUTS = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


def picture(width, height):
    return Image.fromarray(torch.randint(256, (height, width, 3), dtype=torch.uint8).numpy())


def messages(*parts):
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image", "image": each} for each in parts
    ]
    return [{"role": "user", "content": content}]


def for_vllm(chat):
    def part(each):
        return {"type": "image_url", "image_url": {"url": data_url(each["image"])}} if "image" in each else each

    return [{"role": "user", "content": [*map(part, chat[0]["content"])]}]


def expected_tokens(name, chat, count, **options):
    processor = transformers.AutoProcessor.from_pretrained(name, **options)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    inputs = processor.apply_chat_template(chat, **AS_INPUTS)
    return model.generate(**inputs, max_new_tokens=count)[0].tolist()
