"""How a model was loaded. An adapter stores that beside its files, to get the base that it was trained on."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

FILE = "torchwick_config.json"
# It is saved with the model.
_NOTE = "_torchwick_loading"
_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


class Recipe(NamedTuple):
    dtype: torch.dtype | None = None
    quantize: str | None = None


def note(model: Any, recipe: Recipe) -> None:
    """What is None stays as it was."""
    given = {name: str(each).removeprefix("torch.").lower() for name, each in recipe._asdict().items() if each}
    if given:
        vars(model)[_NOTE] = vars(model).get(_NOTE, {}) | given


def save(model: Any, folder: Path) -> None:
    if settings := vars(model).get(_NOTE):
        (folder / FILE).write_text(json.dumps(settings))
    else:
        (folder / FILE).unlink(missing_ok=True)


def stored_in(folder: Path) -> Recipe:
    settings = json.loads((folder / FILE).read_bytes()) if (folder / FILE).is_file() else {}
    if unknown := settings.keys() - Recipe._fields:
        raise ValueError(f"its {FILE} has the unknown setting {min(unknown)}")
    return Recipe(settings.get("dtype") and _DTYPES[settings["dtype"]], settings.get("quantize"))
