"""GGUF models with a vision tower. llama.cpp and `load` must both find the original model in the two files."""

import base64
import math

import pytest
import requests
import torch
import torchwick
import transformers
from torchwick._weights.gguf import plan_loading, sources, towers
from torchwick._weights.gguf.file import GgufFile

from tests.support.chats import drawn
from tests.support.families import vision_model
from tests.support.gguf_headers import changed
from tests.support.helpers import DEVICE, assert_same
from tests.support.llama_tools import llama_server, needs_llama_cpp
from tests.support.mmproj import KINDS, two_files, write_mmproj


def inputs_for(name, processor, picture):
    """Without resizing, where each library has its own way."""
    image, marks = transformers.image_utils.load_image(str(picture)), KINDS[name][2]
    pixels = dict(processor.image_processor([image], do_resize=False, return_tensors="pt"))
    pixels = {key: value for key, value in pixels.items() if key not in ("num_crops", "num_soft_tokens_per_image")}
    tokens = processor.tokenizer(f"Look{marks[0]}{marks[1] * 4}{marks[2]} at this", return_tensors="pt").input_ids
    types = {"token_type_ids" if name == "gemma-3" else "mm_token_type_ids": (tokens == 2).long()}
    return {"input_ids": tokens, **pixels, **types}


@needs_llama_cpp
@pytest.mark.parametrize("name", KINDS)
@pytest.mark.slow_except("qwen3*", "gemma*")
def test_llama_cpp_and_load_see_what_the_original_sees(name, tmp_path, monkeypatch):
    files, picture = two_files(tmp_path, name), drawn(tmp_path / "red.png", "red", (16, 16))
    inputs = inputs_for(name, torchwick.load_processor(files.path), picture)
    with torch.no_grad():
        expected = files.model(**inputs).logits[0, -1]
        model = torchwick.load(files.path, vision=True)
        assert type(model) is type(files.model)
        assert_same(model.cpu()(**inputs).logits[0, -1], expected, 1e-4)

    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<picture>")
    flags = "--image-min-tokens", 4, "--image-max-tokens", 64, "--no-mmproj-offload", "--no-warmup", "-fa", "off"
    with llama_server("-m", files.path, "--mmproj", files.mmproj, "-c", 256, *flags) as address:
        prompt = {
            "prompt_string": "Look<picture> at this",
            "multimodal_data": [base64.b64encode(picture.read_bytes()).decode()],
        }
        request = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "logit_bias": [["a", 100]]}
        reply = requests.post(f"{address}/completion", json=request).json()
    theirs = reply["completion_probabilities"][0]["top_logprobs"]
    for each in theirs:
        assert math.isclose(each["logprob"], expected.log_softmax(0)[each["id"]], abs_tol=0.02)
    assert len(theirs) == 20


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "qwen3.5", "gemma-3", "gemma-4"])
@pytest.mark.slow_except("qwen3*", "gemma*")
def test_the_command_line_takes_a_picture_on_the_fast_path(name, command, tmp_path):
    files = two_files(tmp_path, name)
    replies = [
        command(
            "generate", files.path, "Hi", "--image", drawn(tmp_path / "a.png", colour, (24, 24)), "--max-new-tokens", 6
        ).out
        for colour in ("red", "black")
    ]
    assert replies[0] != replies[1]


def test_the_first_converters_names_for_gemma_3(tmp_path):
    files = two_files(tmp_path, "gemma-3")
    model = files.model
    swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    write_mmproj(
        files.mmproj, model, "gemma3", lambda name: ".".join(swapped.get(each, each) for each in name.split("."))
    )
    loaded = torchwick.load(files.path, vision=True).model.vision_tower.state_dict()
    assert_same(list(loaded.values()), [model.model.vision_tower.state_dict()[name] for name in loaded], 0)
    assert next(iter(loaded.values())).device.type == DEVICE


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["mmproj-F32.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "Qwen3.5-9B.mmproj-Q8_0.gguf"], "Qwen3.5-9B.mmproj-Q8_0.gguf"),
        (["mmproj-Qwen3.5-27B-BF16.gguf", "other.gguf"], None),
    ],
)
def test_a_projector_that_names_another_model_is_passed_over(names, chosen):
    assert sources._projector_among(names, "Qwen3.5-9B-Q4_K_M.gguf") == chosen


def test_a_projector_is_found_wherever_the_quantisation_stands_in_the_models_name():
    names = ["gemma-4-E2B-it-mmproj.gguf", "gemma-4-E4B-it-mmproj.gguf"]
    for model in ("gemma-4-E4B_q4_0-it.gguf", "gemma-4-E4B-qat-it-UD-Q4_K_XL.gguf"):
        assert sources._projector_among(names, model) == names[1]


def test_a_towers_keys_are_honoured_or_refused(tmp_path):
    files = two_files(tmp_path, "qwen3.5")
    text, limit = GgufFile(files.path), {"clip.vision.image_max_pixels": 4096}
    sight = towers.Sight(text, changed(files.mmproj, limit))
    assert sight.processor(torchwick.load_tokenizer(files.path)).image_processor.size["longest_edge"] == 4096
    plan_loading(text, sight=sight)
    for key, value in {"clip.use_silu": True, "clip.vision.window_size": 112}.items():
        with pytest.raises(OSError, match=key):
            plan_loading(text, sight=towers.Sight(text, changed(files.mmproj, {key: value})))


def test_a_missing_or_foreign_projector_is_refused(tmp_path):
    files = two_files(tmp_path, "qwen3.5")
    write_mmproj(files.mmproj, vision_model("gemma-3"), "gemma3")
    with pytest.raises(OSError, match=r"its projector is gemma3.*needs qwen3vl_merger"):
        torchwick.load(files.path, vision=True)
    files.mmproj.unlink()
    with pytest.raises(OSError, match="no vision tower: that is in an mmproj file"):
        torchwick.load(files.path, vision=True)
