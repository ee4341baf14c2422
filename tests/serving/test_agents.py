"""`torchwick serve FILE` with no flags, behind the real clients. The model recites a tool call, then an answer."""

import argparse
import itertools
import json

import openai
import openai_harmony as harmony
import pytest
import tokenizers
import torch
import torchwick
import transformers
from torchwick._cli.parsers import settings_for
from torchwick._cli.serve import _choose_parsers

from tests.serving.requests_to import outliving, serve
from tests.support.checkpoints_on_disk import byte_tokenizer, saved
from tests.support.exports import browser_context, expect, needs_chromium
from tests.support.families import text_model
from tests.support.helpers import tiny_model

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} Use <tool_call>FORM</tool_call>{% endif %}"
    "{% for each in messages %}{% if each.role == 'system' and not loop.first %}"
    "{{ raise_exception('Only the first turn may be a system turn') }}{% endif %}"
    "<|im_start|>{{ each.role }}: {{ each.content }}<|im_end|>{% endfor %}<|im_start|>"
    "{% if messages[-1].role == 'tool' %}<think></think><result>{% else %}<question>{% endif %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
# Each of these is one token, which the model follows with the next.
THOUGHT = ["<question>", "<think>", "I need the weather.", "</think>"]
CALLS = {
    "qwen3.5": ["\n<function=weather>\n", "<parameter=city>\nParis\n</parameter>\n", "</function>\n"],
    "qwen3": ['\n{"name": "weather", ', '"arguments": {"city": ', '"Paris"}}\n'],
}
ANSWER = ["<result>", "It is ", "sunny.", "<end>"]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = {"role": "user", "content": "How is the weather in Paris?"}


def teach(model, *scripts):
    """Each token of a script is then followed by the next."""
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.fill_("norm" in name)
    pairs = [pair for script in scripts for pair in itertools.pairwise(script)]
    for direction, (token, following) in zip(torch.eye(64), pairs, strict=False):
        model.model.embed_tokens.weight[token] = direction
        model.lm_head.weight[following] += 9 * direction


@pytest.fixture(scope="module", params=["qwen3.5", pytest.param("qwen3", marks=pytest.mark.slow)])
def server(request, tmp_path_factory):
    template = TEMPLATE.replace("FORM", "<function=NAME><parameter=NAME>" if request.param == "qwen3.5" else "JSON")
    tokenizer = byte_tokenizer("<end>", "<|im_start|>", "<|im_end|>", template=template, eos_token="<end>")
    call = [*THOUGHT, "<tool_call>", *CALLS[request.param], "</tool_call>", "<end>"]
    tokenizer.add_tokens(call + ANSWER)
    model = tiny_model("Llama", vocab_size=len(tokenizer), num_hidden_layers=1, max_position_embeddings=1024)
    teach(model, *map(tokenizer.convert_tokens_to_ids, (call, ANSWER)))
    torchwick.save_gguf(model, path := tmp_path_factory.mktemp("agent") / "model.gguf", tokenizer=tokenizer)
    start_method = None if request.param == "qwen3.5" else "spawn"
    with serve(str(path), "--api-key", "none", "--draft", "lookup", start_method=start_method) as server:
        yield server.wait()


def test_it_prints_a_few_lines(server):
    server.complete("Hi")
    lines = [each for each in server.log.read_text().splitlines() if each.strip() and "Loading weights" not in each]
    assert len(lines) <= 7, lines
    assert [each.split()[0] for each in lines[-3:]] == ["Memory:", "Context:", "Serving"]
    assert "1,024 tokens" in lines[-2] and server.address in lines[-1]
    assert server.metric("spec_decode_num_drafts_created") > 0


@needs_chromium
def test_the_page_asks_for_the_key_and_folds_thinking_away(server, tmp_path):
    with browser_context(tmp_path) as context:
        page = context.new_page()
        page.goto(server.address)
        for key, problem in (("wrong", "needs an API key"), ("none", "is wrong")):
            expect(page.get_by_role("alert")).to_contain_text(problem)
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use this key").click()
        # The model then answers where it would call a tool.
        call, answer = (server.complete(each, 1).choices[0].prompt_token_ids[-1] for each in ("<tool_call>", ANSWER[0]))
        steering = {"logit_bias": {call: -100, answer: 1}, "temperature": 0}
        page.route("**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | steering))
        page.get_by_label("Message").fill("<b>Hi</b>")
        page.get_by_role("button", name="Send").click()
        for _ in range(2):
            expect(page.locator(".assistant")).to_have_text("".join(ANSWER[:-1]), timeout=60_000)
            expect(page.locator("details:not([open])")).to_have_text(f"Thinking{THOUGHT[2]}")
            expect(page.get_by_role("button", name="Send")).to_be_enabled()
            assert page.locator("b, result").count() == 0
            expect(page.get_by_role("button", name="Picture")).to_be_hidden()
            page.reload()


def test_chat_completions(server):
    def reply(messages):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": False}}]
        chunks = list(
            server.client.chat.completions.create(model=server.model, messages=messages, tools=tools, stream=True)
        )
        return [each.choices[0].delta for each in chunks], chunks[-1].choices[0].finish_reason

    deltas, reason = reply([QUESTION])
    parts = [part for each in deltas for part in each.tool_calls or ()]
    call = {"name": parts[0].function.name, "arguments": "".join(each.function.arguments or "" for each in parts)}
    assert (call["name"], json.loads(call["arguments"]), reason) == ("weather", {"city": "Paris"}, "tool_calls")
    assert "".join(getattr(each, "reasoning", None) or "" for each in deltas) == "I need the weather."

    asked = {"role": "assistant", "tool_calls": [{"id": parts[0].id, "type": "function", "function": call}]}
    deltas, reason = reply([QUESTION, asked, {"role": "tool", "tool_call_id": parts[0].id, "content": "Sunny"}])
    assert ("".join(each.content or "" for each in deltas), reason) == ("It is sunny.", "stop")
    assert server.ranks()[0]["dispatches"] > 0


def test_a_thought_is_cut_at_its_budget(server):
    options = {"temperature": 0, "max_tokens": 3, "extra_body": {"thinking_token_budget": 0}}
    reply = server.client.completions.create(model=server.model, prompt="<question>", **options)
    assert reply.choices[0].text == "<think></think><tool_call>"


def test_the_responses_api(server):
    def reply(items, **options):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
        with server.client.responses.stream(model=server.model, input=items, tools=tools, **options) as stream:
            return stream.get_final_response()

    thought, call = (first := reply([QUESTION])).output
    assert (thought.type, call.name, json.loads(call.arguments)) == ("reasoning", "weather", {"city": "Paris"})
    asked = {"type": "function_call", "call_id": call.call_id, "name": call.name, "arguments": call.arguments}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    whole, continued = reply([QUESTION, asked, result]), reply([result], previous_response_id=first.id)
    assert whole.output_text == continued.output_text == "It is sunny."
    assert continued.usage.input_tokens == whole.usage.input_tokens
    answer, again = {"role": "assistant", "content": "It is sunny."}, {"role": "user", "content": "Again"}
    whole, continued = (
        reply([QUESTION, asked, result, answer, again]),
        reply("Again", previous_response_id=continued.id),
    )
    assert continued.usage.input_tokens == whole.usage.input_tokens


def test_the_messages_api(server):
    def reply(messages):
        tools = [{"name": "weather", "description": "Today's weather", "input_schema": SCHEMA}]
        # As coding agents send them, whatever the model's context.
        limits = {"max_tokens": 32000, "thinking": {"type": "enabled", "budget_tokens": 31999}}
        with server.anthropic.messages.stream(model=server.model, messages=messages, tools=tools, **limits) as stream:
            return stream.get_final_message()

    first = reply([QUESTION])
    call = first.content[-1]
    assert (call.name, call.input, first.stop_reason) == ("weather", {"city": "Paris"}, "tool_use")
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}]}
    second = reply([QUESTION, {"role": "assistant", "content": first.content}, result])
    assert (second.content[-1].text, second.stop_reason) == ("It is sunny.", "end_turn")


def test_a_json_schema(server):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome", "Paris"]}}, "required": ["city"]}
    wanted = {"name": "answer", "schema": schema | {"additionalProperties": False}}
    reply = server.chat([QUESTION], 40, response_format={"type": "json_schema", "json_schema": wanted})
    assert json.loads(reply.choices[0].message.content) in ({"city": "Rome"}, {"city": "Paris"})


def test_a_request_with_no_token_to_choose_fails_alone(server):
    with pytest.raises(openai.InternalServerError, match="no token can be chosen"):
        server.complete(
            "<think></think>", extra_body={"structured_outputs": {"choice": ["Rome"]}, "allowed_token_ids": [5]}
        )
    assert server.complete("<result>").choices[0].text == "It is sunny."


def turn(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("second", ["system", "developer"])
def test_two_system_turns_become_the_one_that_the_template_takes(server, second):
    first, other = turn("system", "Be brief."), turn(second, "Use French.")
    expected = server.chat([turn("system", "Be brief.\n\nUse French."), QUESTION], 1).prompt_token_ids
    for chat in ([first, other, QUESTION], [first, QUESTION, other]):
        assert server.chat(chat, 1).prompt_token_ids == expected
    for options in ({"input": [first, other, QUESTION]}, {"instructions": "Be brief.", "input": [other, QUESTION]}):
        response = server.client.responses.create(model=server.model, max_output_tokens=1, **options)
        assert response.usage.input_tokens == len(expected)


def test_two_system_turns_in_the_messages_api(server):
    def count(system, *turns):
        options = {"model": server.model, "max_tokens": 1, "system": system, "messages": [*turns, QUESTION]}
        usage = server.anthropic.messages.create(**options).usage
        return usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)

    assert count("Be brief.", turn("system", "Use French.")) == count("Be brief.Use French.")


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_system_turn_outlasts_its_response_and_instructions_do_not(server, role):
    def ask(items, **options):
        return server.client.responses.create(model=server.model, input=items, temperature=0, **options)

    history = [turn(role, "Answer in French."), QUESTION]
    response = ask(history, instructions="These apply only once.")
    for options in ({}, {"instructions": "Others."}, {}):
        history += [*(each.model_dump(exclude_none=True) for each in response.output), QUESTION]
        response = ask([QUESTION], previous_response_id=response.id, **options)
        assert response.usage.input_tokens == ask(history, max_output_tokens=1, **options).usage.input_tokens


def test_the_engine_ends_when_the_server_is_killed(server):
    """This is the server's last test."""
    others = server.descendants()
    assert server.ranks()[0]["pid"] in [each.pid for each in others]
    server.process.kill()
    assert not outliving(others)


@pytest.mark.slow
def test_gpt_oss_calls_a_tool_in_its_own_format(tmp_path):
    """vLLM writes and reads that format with the tokens of OpenAI's library, so the tokenizer needs only its marks."""
    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    call = 'assistant<|channel|>commentary to=functions.weather<|message|>{"city":"Paris"}<|call|>'
    script, marks = encoding.encode(call, allowed_special="all"), range(199_998, 200_013)
    words = {f"w{number}": number for number in range(marks.start)} | {encoding.decode([each]): each for each in marks}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    backend.add_special_tokens([encoding.decode([each]) for each in marks])
    options = {"chat_template": "<|channel|>analysis <|call|>", "eos_token": "<|call|>"}
    model = text_model("gpt-oss", vocab_size=marks.stop, max_position_embeddings=1024)
    teach(model, script)
    saved(tmp_path, model, transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options))
    with serve(str(tmp_path), "--max-num-seqs", 1) as server:
        tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": False}}]
        reply = server.wait().client.chat.completions.create(model=server.model, messages=[QUESTION], tools=tools)
    (made,) = reply.choices[0].message.tool_calls
    assert (made.function.name, json.loads(made.function.arguments)) == ("weather", {"city": "Paris"})


@pytest.mark.parametrize(
    ("template", "tools", "reasoning"),
    [
        ("{{ messages[0].content }}", None, None),
        ('<tool_call>{"name": ...}', "hermes", None),
        ("<tool_call>{% if false %}<think>{% endif %}", "hermes", None),
        ("<tool_call> assistant: <think>\n", "hermes", "qwen3"),
        ("<|channel|>analysis <|call|>", "openai", "openai_gptoss"),
        ("<|channel>thought <|tool_call>", "gemma4", "gemma4"),
    ],
)
def test_parsers_follow_the_template(template, tools, reasoning):
    settings = settings_for(byte_tokenizer(template=template), None)
    assert (settings.get("tool_call_parser"), settings.get("reasoning_parser")) == (tools, reasoning)


@pytest.mark.parametrize(
    ("template", "flags", "expected"),
    [
        ("<tool_call>", {}, "hermes"),
        ("<tool_call>", {"tool_call_parser": "pythonic"}, "pythonic"),
        ("<tool_call><think>{{ raise_exception('no') }}", {}, None),
    ],
)
def test_flags_come_first_and_a_template_that_fails_costs_only_the_parsers(tmp_path, template, flags, expected):
    saved(tmp_path, tiny_model("Llama"), byte_tokenizer(template=template))
    unset = ["tokenizer", "tokenizer_revision", "revision", "trust_remote_code", "chat_template"]
    unset += ["tool_call_parser", "enable_auto_tool_choice", "reasoning_parser"]
    arguments = argparse.Namespace(model_tag=str(tmp_path), **dict.fromkeys(unset) | flags)
    _choose_parsers(arguments)
    assert arguments.tool_call_parser == expected
