"""Several system turns, with real templates. test_agents.py sends them through each API."""

from pathlib import Path

import pytest
from torchwick._vllm.server.system_turns import fitted

from tests.support.checkpoints_on_disk import byte_tokenizer

TEMPLATES = Path(__file__).parents[2] / "build/llama.cpp-source/models/templates"
QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
EACH_TURN = "{% for turn in messages %}{{ turn.content }};{% endfor %}"
FIRST_ONLY = "{% for turn in messages %}{{ turn.content if loop.first or turn.role != 'system' }};{% endfor %}"


def system(content, role="system"):
    return {"role": role, "content": content}


def test_they_are_merged_only_for_a_template_that_would_lose_one():
    chat = [system("A"), system("B", "developer"), QUESTION, ANSWER, system("C"), QUESTION]
    assert fitted(chat, byte_tokenizer(), EACH_TURN) == chat
    assert fitted(chat, byte_tokenizer(), FIRST_ONLY) == [system("A\n\nB\n\nC"), QUESTION, ANSWER, QUESTION]


def test_parts_stay_parts():
    def text(text):
        return {"type": "text", "text": text}

    chat = [system([text("A")]), system([text("B"), {"type": "image"}]), system([text("C")]), system([]), QUESTION]
    merged = system([text("A\n\nB"), {"type": "image"}, text("C")])
    assert fitted(chat, byte_tokenizer(), FIRST_ONLY) == [merged, QUESTION]


@pytest.mark.skipif(not TEMPLATES.exists(), reason="it needs llama.cpp's source")
@pytest.mark.parametrize(("name", "merges"), [("Qwen3.5-4B", True), ("Qwen-Qwen2.5-7B-Instruct", False)])
def test_qwens_own_templates(name, merges):
    tokenizer, template = byte_tokenizer(), (TEMPLATES / f"{name}.jinja").read_text()
    chat = fitted([system("Be brief."), system("Use French."), QUESTION], tokenizer, template)
    between = "\n\n" if merges else "<|im_end|>\n<|im_start|>system\n"
    expected = f"<|im_start|>system\nBe brief.{between}Use French.<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n"
    assert tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False) == expected
