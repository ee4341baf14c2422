"""Models with a vision tower, against transformers' own generate() on the CPU."""

import copy

import pytest
import torch
import torchwick

from tests.support.families import IMAGE, IMAGE_END, IMAGE_START, VISION, image_inputs, text_model, vision_model
from tests.support.generation import PADDED, PROMPT, generate
from tests.support.helpers import DEVICE, moved, stat

PICTURE = [IMAGE_START, *[IMAGE] * 4, IMAGE_END]
WITH_PICTURES = torch.tensor([[0, 0, 5, *PICTURE, 17, 42], [8, 3, 77, 21, *PICTURE, 54]])


def pair(name):
    reference = vision_model(name)
    return reference, torchwick.optimize(copy.deepcopy(reference))


@pytest.mark.parametrize("name", VISION)
@pytest.mark.slow_except("qwen*", "gemma-3")
def test_greedy_tokens_equal_the_cpus_with_and_without_pictures(name):
    reference, model = pair(name)
    pictures = image_inputs(name, WITH_PICTURES)
    expected = generate(reference, WITH_PICTURES, **pictures).tolist()
    assert generate(model, WITH_PICTURES, **moved(pictures, DEVICE)).tolist() == expected
    assert generate(reference, WITH_PICTURES, **image_inputs(name, WITH_PICTURES)).tolist() != expected

    text = PADDED[:2]
    assert generate(model, text).tolist() == generate(reference, text).tolist()
    torch.webgpu.reset_stats()
    generate(model, text)
    assert stat("plans_compiled") == 0


def test_a_prompt_of_embeddings():
    reference = text_model("qwen3.5")
    models, embeddings = (reference, torchwick.optimize(copy.deepcopy(reference))), torch.randn(1, 7, 64)
    options = {"max_new_tokens": 6, "min_new_tokens": 4, "repetition_penalty": 1.3}
    options["eos_token_id"] = reference.generate(inputs_embeds=embeddings, **options)[0, 2].item()
    expected, actual = (each.generate(inputs_embeds=embeddings.to(each.device), **options) for each in models)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("positions", [[4, 5, 6, 7, 8, 9, 10], [0, 1, 1, 1, 9, 3, 4]])
def test_any_position_ids(positions):
    reference = text_model("gemma-3")
    models = reference, torchwick.optimize(copy.deepcopy(reference))
    expected, actual = (generate(each, position_ids=torch.tensor([positions], device=each.device)) for each in models)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-3"])
def test_more_pictures_than_places_for_them(name):
    reference, model = pair(name)
    prompt = WITH_PICTURES[1:]
    pictures = image_inputs(name, WITH_PICTURES)
    pictures |= {key: value[1:] for key, value in pictures.items() if key.endswith("type_ids")}
    with pytest.raises(ValueError, match=r"[Ii]mage features and image tokens do not match"):
        generate(model, prompt, **moved(pictures, DEVICE))
    assert generate(model).tolist() == generate(reference).tolist()


def test_a_picture_for_a_model_without_a_tower():
    with pytest.raises(ValueError, match=r"no vision tower.*vision=True"):
        generate(torchwick.optimize(text_model("qwen3.5")), PROMPT, pixel_values=torch.randn(16, 96))
