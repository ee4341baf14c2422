"""Reads the images of `--image` and `/image`, and turns them into a model's inputs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO


@dataclass(frozen=True, eq=False)
class Picture:
    image: Any
    # The tokens that stand for it in a prompt.
    token_count: int


def read_image(file: str | BinaryIO) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(Path(file).expanduser() if isinstance(file, str) else file) as image:
            # A phone stores a photo as its sensor lay, with a note of how to turn it.
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except Exception as error:  # Each format's decoder has errors of its own.
        raise ValueError(f"cannot read the image {file}: {getattr(error, 'strerror', None) or error}") from None
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


def as_parts(text: str, images: list[Any]) -> list[dict[str, Any]]:
    return [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]


class Eyes:
    def __init__(self, processor: Any, image_token: int) -> None:
        self.processor, self.image_token = processor, image_token

    def process(self, text: str, images: list[Any], add_special_tokens: bool = False) -> dict[str, Any]:
        try:
            options = {"add_special_tokens": add_special_tokens, "return_tensors": "pt"}
            return dict(self.processor(text=[text], images=[images], **options))
        except Exception as error:  # Processors count placeholders in many ways, or run out of images.
            raise ValueError(f"the prompt and its {len(images)} images do not go together: {error!r}") from None

    def process_alone(self, images: list[Any]) -> dict[str, Any]:
        if not self.processor.chat_template:
            return self.process(self.processor.image_token * len(images), images)
        message = {"role": "user", "content": as_parts("", images)}
        return self.process(self.processor.apply_chat_template([message], tokenize=False), images)

    def picture_of(self, image: Any) -> Picture:
        count = int((self.process_alone([image])["input_ids"] == self.image_token).sum())
        if count == 0:
            raise ValueError("the model's chat template has no place for an image")
        return Picture(image, count)
