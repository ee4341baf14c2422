"""Reads the examples of `torchwick finetune`, and marks the tokens that are to be learned."""

import csv
import itertools
import json
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

IGNORED = -100
_ROLES = {name: name for name in ("system", "developer", "user", "assistant", "tool", "ipython")}
# As ShareGPT has them.
_ROLES |= {"human": "user", "gpt": "assistant"}
_LONGEST_FIELD = 2**31 - 1


class Record(NamedTuple):
    # Where it is, for an error.
    place: str
    fields: Any


class Example(NamedTuple):
    tokens: list[int]
    labels: list[int]


def _lines_of(path: Path) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield Record(f"{path}, line {number}", line.rstrip("\n"))


def _parsed(line: Record) -> Record:
    try:
        return Record(line.place, json.loads(line.fields))
    except ValueError as error:
        raise ValueError(f"{line.place} is not JSON: {getattr(error, 'msg', error)}") from None


def _json_records(path: Path) -> Iterator[Record]:
    """Such a file may hold one list, or a record on each line."""
    lines = list(_lines_of(path))
    if not lines or not lines[0].fields.lstrip().startswith("["):
        return map(_parsed, lines)
    try:
        listed = json.loads(path.read_text(encoding="utf-8-sig"))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno} is not JSON: {error.msg}") from None
    return (Record(f"{path}, record {number}", each) for number, each in enumerate(listed, 1))


def _table_records(path: Path) -> Iterator[Record]:
    csv.field_size_limit(_LONGEST_FIELD)
    with path.open(encoding="utf-8-sig") as file:
        # The header shows how the table was saved.
        header = next(filter(str.strip, file), "")
        separator = max(",;\t", key=header.count)
        style: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in header, "strict": True}
        file.seek(0)
        rows = csv.reader(file, **style)
        filled = (row for row in rows if "".join(row).strip())
        try:
            names = [name.strip().lower() for name in next(filled, [])]
            for row in filled:
                if len(row) > len(names):
                    raise csv.Error("it has more fields than the first line names")
                yield Record(f"{path}, line {rows.line_num}", dict(zip(names, row, strict=False)))
        except csv.Error as error:
            raise ValueError(f"{path}, line {rows.line_num}: {error}") from None


def _dataset_records(source: str) -> Iterator[Record]:
    import datasets

    path = Path(source)
    if path.is_file():
        splits = datasets.load_dataset(str(path.absolute().parent), data_files=path.name)
    elif path.is_dir() or not path.suffix:
        splits = datasets.load_dataset(source)
    else:
        raise FileNotFoundError(f"{source} does not exist")
    if "train" not in splits and len(splits) > 1:
        raise ValueError(f"{source} has no split named train, but {', '.join(splits)}")
    rows = splits.get("train") or next(iter(splits.values()))
    return (Record(f"{source}, record {number}", each) for number, each in enumerate(rows, 1))


def read(source: str) -> list[Record]:
    """Files of text are read here, so that an error can name a line. `datasets` reads all others."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower() if path.is_file() else ""
    try:
        if suffix in (".json", ".jsonl", ".ndjson"):
            records = list(_json_records(path))
        elif suffix in (".csv", ".tsv"):
            records = list(_table_records(path))
        elif suffix == ".txt":
            records = [Record(place, {"text": text}) for place, text in _lines_of(path)]
        else:
            records = list(_dataset_records(str(path)))
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8 text; save it as that") from None
    if not records:
        raise ValueError(f"{source} has no examples")
    return records


def _chat_of(messages: Any) -> list[dict[str, Any]]:
    if not isinstance(messages, list) or not all(isinstance(each, dict) for each in messages):
        raise ValueError("its messages are not a list of objects")
    chat: list[dict[str, Any]] = []
    for each in messages:
        if "from" in each:
            each = {"role": each["from"], "content": each.get("value")}
        # A table gives each message the fields of all others.
        message = {name: value for name, value in each.items() if value is not None}
        role = _ROLES.get(str(message.get("role")).strip().lower())
        if role is None or not (isinstance(message.get("content"), str) or "tool_calls" in message):
            raise ValueError(
                f"its message {len(chat) + 1} needs a text as its content, and a role such as user or assistant"
            )
        chat.append({"content": ""} | message | {"role": role})
    return chat


def _learning(tokens: list[int], prompt: list[int]) -> Example:
    """The last token of a prompt may join with what follows, and is then learned too."""
    given = max(sum(itertools.takewhile(bool, map(operator.eq, tokens, prompt))), 1)
    return Example(tokens, [IGNORED] * given + tokens[given:])


def _chat_examples(tokenizer: Any, chat: list[dict[str, Any]], first: int, fields: dict[str, Any]) -> list[Example]:
    """Each reply from `first` on, after the prompt that it would have in a chat.

    Replies share an example while each one's text starts the next's. Some templates rewrite earlier turns.
    """
    if not tokenizer.chat_template:
        raise ValueError("it is a chat, and the model has no chat template; give it texts, or prompts and completions")
    tools = json.loads(fields["tools"]) if isinstance(fields.get("tools"), str) else fields.get("tools")
    options = {"tools": tools or None, "return_dict": False, **fields.get("chat_template_kwargs", {})}
    examples: list[Example] = []
    for turn in range(first, len(chat)):
        if chat[turn]["role"] == "assistant":
            prompt = tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True, **options) if turn else []
            example = _learning(tokenizer.apply_chat_template(chat[: turn + 1], **options), prompt)
            if examples and example.tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
                earlier = examples.pop().labels
                example.labels[: len(earlier)] = earlier
            examples.append(example)
    if not examples:
        raise ValueError("it has no message from the assistant")
    return examples


def _text_example(tokenizer: Any, prompt: Any, text: Any) -> Example:
    if not isinstance(prompt, str) or not isinstance(text, str) or not text.strip():
        raise ValueError("it has nothing to learn: its text or its completion is empty, or is not text")
    tokens, end = tokenizer.encode(prompt + text), tokenizer.eos_token_id
    return _learning(tokens if end is None or tokens[-1:] == [end] else [*tokens, end], tokenizer.encode(prompt))


def _examples_in(tokenizer: Any, record: Any) -> list[Example]:
    fields = {name: each for name, each in record.items() if each is not None} if isinstance(record, dict) else {}
    if fields.keys() & {"image", "images"}:
        raise ValueError("it has pictures, and only text can be learned")
    if (messages := fields.get("messages", fields.get("conversations"))) is not None:
        return _chat_examples(tokenizer, _chat_of(messages), 0, fields)
    if isinstance(fields.get("prompt"), list) and "completion" in fields:
        prompt = _chat_of(fields["prompt"])
        return _chat_examples(tokenizer, prompt + _chat_of(fields["completion"]), len(prompt), fields)
    if fields.keys() >= {"prompt", "completion"}:
        return [_text_example(tokenizer, fields["prompt"], fields["completion"])]
    if "text" in fields:
        return [_text_example(tokenizer, "", fields["text"])]
    raise ValueError("it needs `messages`, or `prompt` and `completion`, or `text`")


def examples_of(records: list[Record], tokenizer: Any) -> list[Example]:
    import jinja2

    examples = []
    for place, fields in records:
        try:
            examples += _examples_in(tokenizer, fields)
        except (ValueError, TypeError, jinja2.TemplateError) as error:
            raise ValueError(f"{place}: {error}") from None
    return examples


def cut_to(length: int, examples: list[Example]) -> list[Example]:
    """Without those that then have nothing to learn."""
    cut = (Example(each.tokens[:length], each.labels[:length]) for each in examples)
    return [each for each in cut if any(label != IGNORED for label in each.labels)]
