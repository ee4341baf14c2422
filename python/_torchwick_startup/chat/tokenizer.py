"""What a chat uses of transformers' tokenizer, from `tokenizers` and `jinja2` alone."""

import functools
import json
import time
from typing import Any, NoReturn

import tokenizers
from jinja2 import TemplateError, ext, nodes, parser, sandbox


class _Generation(ext.Extension):
    """Its blocks mark what a model is trained on, and change no text."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own attribute.

    def parse(self, tokens: parser.Parser) -> nodes.Node:
        next(tokens.stream)
        return nodes.Scope(tokens.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class PlainTokenizer:
    def __init__(self, definition: bytes, chat_template: str | None, special_tokens: dict[str, Any]) -> None:
        self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self.chat_template, self._special_tokens = chat_template, special_tokens

    def encode(self, text: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, tokens: list[int], skip_special_tokens: bool = False, **_: Any) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens))

    @functools.cached_property
    def _template(self) -> Any:
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
        )
        jinja.filters["tojson"] = _to_json
        return jinja.from_string(self.chat_template or "", {"raise_exception": _refuse, "strftime_now": time.strftime})

    def apply_chat_template(self, messages: list[Any], tokenize: bool, **names: Any) -> str:
        usual = {"tools": None, "documents": None, "add_generation_prompt": False}
        return str(self._template.render(self._special_tokens | usual | names, messages=messages))
