"""Picks vLLM's parsers of tool calls and of reasoning, by the marks that a model's chat template writes."""

from typing import Any

# A name, and its marks. The first whose marks are all in the template counts.
_Parsers = tuple[tuple[Any, ...], ...]
_TOOL_PARSERS: _Parsers = (
    ("openai", "<|channel|>", "<|call|>"),
    ("gemma4", "<|tool_call>"),
    ("qwen3_coder", "<tool_call>", "<function=", "<parameter="),
    ("glm47", "<tool_call>", "<arg_key>"),
    # These share marks with later rows, and write their calls in other ways.
    (None, "<tool_call>", "<invoke name="),
    (None, "<tool_call>", "<tool_calls>"),
    (None, "<|start_header_id|>", "<function="),
    ("hermes", "<tool_call>"),
    ("mistral", "[TOOL_CALLS]"),
    ("lfm2", "<|tool_call_start|>"),
    # Those of LFM2 and LFM2.5-Instruct never write a call.
    ("lfm2", "List of tools: "),
    ("granite", "<|tool_call|>"),
    ("llama3_json", "<|start_header_id|>", "ipython"),
)
_REASONING_PARSERS = (("openai_gptoss", "<|channel|>", "analysis"), ("gemma4", "<|channel>"), ("mistral", "[THINK]"))


def _first_in(template: str, parsers: _Parsers) -> str | None:
    return next((name for name, *marks in parsers if all(mark in template for mark in marks)), None)


def _start_of_a_reply(tokenizer: Any, template: str) -> str:
    chat, options = [{"role": "user", "content": "Hello"}], {"add_generation_prompt": True, "tokenize": False}
    return str(tokenizer.apply_chat_template(chat, chat_template=template, **options)).rstrip()


def settings_for(tokenizer: Any, template: str | None) -> dict[str, Any]:
    """By the names of `vllm serve`'s arguments."""
    if template is None:
        if not tokenizer.chat_template:
            return {}
        template = tokenizer.get_chat_template(tools=[])
    settings: dict[str, Any] = {"reasoning_parser": _first_in(template, _REASONING_PARSERS)}
    if tools := _first_in(template, _TOOL_PARSERS):
        settings |= {"tool_call_parser": tools, "enable_auto_tool_choice": True}
    # Some models never think, though their template handles thoughts in earlier turns. A parser would wait for the end.
    if "<think>" in template:
        start = _start_of_a_reply(tokenizer, template)
        if "enable_thinking" in template or start.endswith("<think>"):
            settings["reasoning_parser"] = "qwen3"
        if "enable_thinking" in template and start.endswith("</think>"):
            settings["default_chat_template_kwargs"] = {"enable_thinking": False}
    return {name: value for name, value in settings.items() if value}
