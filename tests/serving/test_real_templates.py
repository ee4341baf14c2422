"""The chat templates that come with llama.cpp. The parser that we choose must read the call that a template writes."""

import json
import re

import pytest
from torchwick._cli.parsers import settings_for
from torchwick._end_tokens import find_end_tokens
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager

from tests.support.checkpoints_on_disk import byte_tokenizer
from tests.support.llama_tools import SOURCE, needs_llama_cpps_source

pytestmark = [pytest.mark.slow, needs_llama_cpps_source]

TEMPLATES = {path.stem: path for path in sorted((SOURCE / "models" / "templates").glob("*.jinja"))}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it", "parameters": SCHEMA}}]
QUESTION = {"role": "user", "content": "Is it warm in Paris?"}
CALL = {"id": "a12345678", "type": "function", "function": {"name": "weather", "arguments": {"city": "Paris"}}}
# Those of the families that the docs name.
EXPECTED = {
    "Qwen3.5-4B": ("qwen3_coder", "qwen3"),
    "Qwen3-Coder": ("qwen3_coder", None),
    "Qwen-Qwen3-0.6B": ("hermes", "qwen3"),
    "Qwen-Qwen2.5-7B-Instruct": ("hermes", None),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("hermes", None),
    "openai-gpt-oss-120b": ("openai", "openai_gptoss"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "GLM-4.7-Flash": ("glm47", "qwen3"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral"),
    "LFM2-8B-A1B": ("lfm2", None),
    "LFM2.5-Instruct": ("lfm2", None),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite", None),
    "ibm-granite-granite-4.0": ("hermes", None),
    "meta-llama-Llama-3.1-8B-Instruct": ("llama3_json", None),
    "microsoft-Phi-3.5-mini-instruct": (None, None),
}


def tokenizer_for(name):
    """Each mark that the template writes is a token."""
    template = TEMPLATES[name].read_text(encoding="utf-8")
    tokenizer = byte_tokenizer("<s>", "</s>", template=template, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens([*re.findall(r"<[\w|/]+>|\[/?[A-Z_]+\]", template), "<|python_tag|>"])
    return tokenizer


@pytest.mark.parametrize("name", EXPECTED)
def test_the_documented_families_get_their_parsers(name):
    settings = settings_for(tokenizer_for(name), None)
    assert (settings.get("tool_call_parser"), settings.get("reasoning_parser")) == EXPECTED[name]


def test_ministrals_thoughts_are_parted_from_its_reply():
    tokenizer = tokenizer_for("mistralai-Ministral-3-14B-Reasoning-2512")
    request = ChatCompletionRequest(model="m", messages=[QUESTION])
    parser = ParserManager.get_parser("mistral", "mistral", enable_auto_tools=True, tokenizer=tokenizer)(tokenizer)
    assert parser.parse("[THINK]Hmm[/THINK]Yes", request, enable_auto_tools=True)[:2] == ("Hmm", "Yes")
    assert parser.parse("Yes", request, enable_auto_tools=True)[:2] == (None, "Yes")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chosen_parser_reads_the_templates_own_call(name):
    tokenizer = tokenizer_for(name)
    chosen = settings_for(tokenizer, None).get("tool_call_parser")
    # That of gpt-oss reads the tokens of its real vocabulary.
    if chosen in (None, "openai"):
        pytest.skip("it gets no parser of text")
    options = {"tools": TOOLS, "tokenize": False}
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template(
        [QUESTION, {"role": "assistant", "content": "", "tool_calls": [CALL]}], **options
    )
    if whole.count("Paris") == prompt.count("Paris"):
        pytest.skip("it writes no calls")
    shared = next(length for length in range(len(prompt), -1, -1) if whole.startswith(prompt[:length]))
    # The two may part in the middle of a mark.
    reply = whole[re.search(r"(<[\w|/]*)?\Z", whole[:shared]).start() :]
    # Mistral's models leave it to the server to number a call.
    reply = reply.replace(f"[CALL_ID]{CALL['id']}", "")
    for end in tokenizer.convert_ids_to_tokens(find_end_tokens(tokenizer.get_added_vocab())):
        reply = reply.partition(end)[0]

    request = ChatCompletionRequest(model="m", messages=[QUESTION], tools=TOOLS, tool_choice="auto")
    parser = ParserManager.get_parser(chosen, None, enable_auto_tools=True, tokenizer=tokenizer)
    _, _, calls = parser(tokenizer, request.tools).parse(reply, request, enable_auto_tools=True)
    assert [(call.name, json.loads(call.arguments)) for call in calls or ()] == [("weather", {"city": "Paris"})], reply
