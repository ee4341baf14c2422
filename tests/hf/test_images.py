"""Models with a vision tower, against transformers' own generate() on the CPU."""

import copy
from unittest import mock

import pytest
import torch
import torchwick
from torch.nn.functional import scaled_dot_product_attention
from torchwick._hf.stepping.known_caches import CACHE_ARGUMENT

from tests.support.families import IMAGE, IMAGE_END, IMAGE_START, VISION, image_inputs, text_model, vision_model
from tests.support.generation import PADDED, PROMPT, generate
from tests.support.helpers import DEVICE, moved, small_sizes, stat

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


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "mistral-3"])
@pytest.mark.slow_except("qwen3-vl")
def test_pictures_take_the_compiled_prefill_across_chunks_and_after_a_cache(name, monkeypatch):
    small_sizes(monkeypatch, chunk_tokens=16, few_keys=64)
    (reference, model), text = pair(name), torch.arange(20, 33).expand(2, -1)
    prompt = torch.cat([text, WITH_PICTURES[1].expand(2, -1), text], dim=1)
    prompt[0, :3] = 0
    pictures = image_inputs(name, prompt)
    options = {"return_dict_in_generate": True, "output_logits": True, "max_new_tokens": 3}
    expected = generate(reference, prompt, **pictures, **options)

    def run(**more):
        actual = generate(model, prompt, **moved(pictures, DEVICE), **options | more)
        torch.testing.assert_close(moved(actual.logits, "cpu"), expected.logits, atol=1e-4, rtol=1e-4)

    run()
    # An eager pass would have all of the prompt's queries.
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", wraps=scaled_dot_product_attention) as eager:
        run()
    assert all(call.args[0].shape[2] != prompt.shape[1] for call in eager.call_args_list)
    if name == "mistral-3":
        run(**{CACHE_ARGUMENT: generate(model, prompt[:, :5], **options | {"max_new_tokens": 1})[CACHE_ARGUMENT]})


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
