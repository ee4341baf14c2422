"""Chats that keep a state which cannot be cut back, and chats with pictures."""

import itertools

import pytest
import torch
import torchwick
import transformers
from _torchwick_startup.chat.printer import Printer
from packaging.version import Version
from torchwick._extension import core

from tests.support.chats import THINKING, drawn, replies_in, saved_with_processor, speaking_ascii
from tests.support.checkpoints_on_disk import byte_tokenizer, saved, saved_as_gguf
from tests.support.families import text_model, vision_model
from tests.support.helpers import DEVICE, prefilled_counts, small_sizes, stat, tiny_model


@pytest.fixture
def read_counts(monkeypatch):
    return prefilled_counts(monkeypatch)


def replies_of(model, tokenizer, texts, count):
    """With the THINKING template."""
    history, replies = "", []
    for text in texts:
        history += f"u:{text};a:"
        prompt = torch.tensor([tokenizer.encode(history + "<think>")], device=model.device)
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count)
        replies.append(tokenizer.decode(tokens[0, prompt.shape[1] :]))
        history += replies[-1][-5:] + ";"
    return replies


@pytest.mark.parametrize("name", ["qwen3.5", "gemma-3"])
def test_a_chat_prefills_its_history_once_though_the_template_rewrites_the_last_turn(
    command, tmp_path, name, read_counts, monkeypatch
):
    """A reply goes all the way round a window's ring, and makes the cache grow."""
    small_sizes(monkeypatch, chunk_tokens=16, few_keys=64)
    model, tokenizer = speaking_ascii(text_model(name, vocab_size=256)), byte_tokenizer(template=THINKING)
    output = command("chat", saved(tmp_path, model, tokenizer), "--max-new-tokens", 70, stdin="One\nTwo\nSix")
    assert replies_in(output) == replies_of(model, tokenizer, ["One", "Two", "Six"], 70)
    assert read_counts == [len("u:One;a:<think>"), *[len("reply;u:Two;a:<think>")] * 2]


@pytest.mark.filterwarnings("ignore::torchwick.SlowLoopWarning")
@pytest.mark.parametrize(("name", "settings"), [("phi-3", {}), ("gemma-3", {"no_repeat_ngram_size": 2})])
def test_chats_past_a_short_rope_and_through_transformers_loop(command, tmp_path, name, settings):
    model, tokenizer = speaking_ascii(text_model(name, vocab_size=256)), byte_tokenizer(template=THINKING)
    model.generation_config.update(**settings)
    output = command("chat", saved(tmp_path, model, tokenizer), "--max-new-tokens", 9, stdin="One\nTwo\nSix")
    assert replies_in(output) == replies_of(torchwick.optimize(model), tokenizer, ["One", "Two", "Six"], 9)


def test_a_reply_that_is_stopped_stays_in_the_conversation(command, tmp_path, monkeypatch):
    model, tokenizer = speaking_ascii(text_model("qwen3.5", vocab_size=256)), byte_tokenizer(template=THINKING)
    put, counts = Printer.put, itertools.count(1)

    def stop_at_the_seventh(printer, token):
        put(printer, token)
        if next(counts) % 7 == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(Printer, "put", stop_at_the_seventh)
    output = command("chat", saved(tmp_path, model, tokenizer), stdin="One\nTwo")
    assert replies_in(output) == replies_of(model, tokenizer, ["One", "Two"], 7)


FITS_MASKS_TO_WINDOWS = pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.20"), reason="its mask for a picture does not fit a full window"
)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", pytest.param("gemma-3", marks=FITS_MASKS_TO_WINDOWS)])
def test_pictures_in_several_turns_give_the_replies_of_transformers_alone(command, tmp_path, name):
    folder = saved_with_processor(tmp_path / "model", name)
    red, blue = drawn(tmp_path / "a red.png", "red"), drawn(tmp_path / "blue.png", "blue", (16, 24))
    turns = [("Hi", []), ("One", [red]), ("Two", []), ("Six", [blue, red])]
    typed = [line for text, files in turns for line in (*(f"/image '{file}'" for file in files), text)]
    typed.insert(3, f"/image {tmp_path / 'model' / 'config.json'}")
    output = command("chat", folder, "--max-new-tokens", 5, stdin="\n".join(typed))
    assert output.err.count("cannot read the image") == 1

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    processor, messages = transformers.AutoProcessor.from_pretrained(folder), []
    for text, files in turns:
        parts = [*({"type": "image", "path": str(file)} for file in files), {"type": "text", "text": text}]
        messages.append({"role": "user", "content": parts})
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, **options)
        reply = processor.decode(model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :])
        messages.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    assert replies_in(output) == [message["content"][0]["text"] for message in messages[1::2]]


def test_a_turn_that_is_stopped_leaves_no_picture_in_the_cache(command, tmp_path, monkeypatch):
    folder, options = saved_with_processor(tmp_path / "model", "qwen3.5"), ("--max-new-tokens", 5)
    red, blue = drawn(tmp_path / "red.png", "red"), drawn(tmp_path / "blue.png", "blue")
    expected = [replies_in(command("generate", folder, "Hi", "--image", file, *options)) for file in (red, blue)]
    assert expected[0] != expected[1]
    reply, stops = core.Conversation.reply, iter([True, False])

    def stop_once(*arguments):
        if next(stops):
            raise KeyboardInterrupt
        return reply(*arguments)

    monkeypatch.setattr(core.Conversation, "reply", stop_once)
    assert replies_in(command("chat", folder, "--image", red, *options, stdin=f"Hi\n/image {blue}\nHi")) == expected[1]


def test_bad_requests_for_pictures_get_one_message(command, tmp_path):
    picture, model = drawn(tmp_path / "red.png", "red"), speaking_ascii(tiny_model("Llama", vocab_size=260))
    blind, seeing = saved(tmp_path / "blind", model), saved_with_processor(tmp_path / "model", "qwen3.5")
    for arguments, message in [
        ((blind, "Hi"), "no vision tower"),
        ((saved_as_gguf(tmp_path / "a.gguf", model), "Hi"), "no vision tower"),
        ((seeing, "No place for it", "--raw"), "placeholder|do not go together"),
        ((seeing, "Hi", "--image", tmp_path / "none.png"), "cannot read the image.*No such file"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command("generate", *arguments, "--image", picture)
    output = command("chat", blind, "--max-new-tokens", 2, stdin=f"One\n/image {picture}\nTwo")
    assert output.err.count("no vision tower") == 1
    assert replies_in(output) == replies_in(command("chat", blind, "--max-new-tokens", 2, stdin="One\nTwo"))


@pytest.mark.parametrize(
    ("name", "without", "with_tower"),
    [
        ("qwen3.5", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"),
        ("qwen3-vl", "Qwen3VLForConditionalGeneration", "Qwen3VLForConditionalGeneration"),
        ("mistral-3", "Mistral3ForConditionalGeneration", "Mistral3ForConditionalGeneration"),
    ],
)
def test_the_hubs_layouts_load_with_and_without_their_towers(tmp_path, name, without, with_tower):
    reference, prompt = vision_model(name), torch.tensor([[8, 3, 77]])
    reference.save_pretrained(tmp_path)
    for vision, kind in ((False, without), (True, with_tower)):
        model = torchwick.load(tmp_path, vision=vision)
        assert type(model).__name__ == kind
        tokens = model.generate(prompt.to(DEVICE), max_new_tokens=5)
        assert tokens.tolist() == reference.generate(prompt, max_new_tokens=5).tolist()


@pytest.mark.real_checkpoint
@pytest.mark.slow
def test_a_trained_model_names_the_colour_in_a_picture(tmp_path):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False)
    parts = [{"type": "image", "path": str(drawn(tmp_path / "a.png", "red", (256, 256)))}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What color is the circle?"}]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options).to(DEVICE)
    tokens = torchwick.load(name, vision=True).generate(**inputs, max_new_tokens=6)
    assert "red" in processor.decode(tokens[0, inputs["input_ids"].shape[1] :]).lower()
    assert stat("dispatches") > 0
