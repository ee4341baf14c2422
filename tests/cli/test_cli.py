import json
import time

import gguf
import pytest
import torch
import torchwick
import transformers
from _torchwick_startup.chat.printer import Printer
from _torchwick_startup.chat.progress import shader_progress
from torchwick._extension import core, native

from tests.support.checkpoints_on_disk import FIRST_EXTRA, TEMPLATE, WORD, byte_tokenizer, reciter, saved, saved_as_gguf
from tests.support.families import vision_model
from tests.support.helpers import prefilled_counts, run_python, stat, tiny_model


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def reference():
    """Its vocabulary is the printable ASCII characters and a few more."""
    model = tiny_model("Llama", vocab_size=256, max_position_embeddings=200)
    model.lm_head.weight.data[94:] = 0
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reference, tokenizer):
    return saved(tmp_path_factory.mktemp("model"), reference, tokenizer)


@pytest.fixture
def expected(reference, tokenizer):
    def continuation(text):
        prompt = torch.tensor([tokenizer.encode(text)])
        tokens = reference.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8)
        return tokenizer.decode(tokens[0, prompt.shape[1] :])

    return continuation


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [
        (["Hi {{ x }}"], "u:Hi {{ x }};a:"),
        (["-", "--system", "Be kind", "--no-think"], "s:Be kind;u:From stdin;a:hush"),
        (["Once", "--raw", "--top-k", 1, "--temperature", 2], "Once"),
    ],
)
def test_generate_writes_only_the_reply_to_stdout(command, folder, expected, arguments, prompt):
    output = command("generate", folder, *arguments, "--max-new-tokens", 8, stdin="From stdin")
    assert output.out == expected(prompt) + "\n"
    assert "8 tokens" in output.err
    assert stat("dispatches") > 0


def test_a_seed_repeats_a_sampled_reply(command, folder):
    replies = [
        command("generate", folder, "Hi", "--temperature", 1, "--max-new-tokens", 20, "--seed", seed).out
        for seed in (1, 1, 2)
    ]
    assert replies[0] == replies[1] != replies[2]


def test_a_seed_gives_the_draws_of_generate(command, folder, tokenizer):
    flags = "--temperature", 1.5, "--top-p", 0.9, "--min-p", 0.01, "--repetition-penalty", 1.2, "--max-new-tokens", 20
    reply = command("generate", folder, "Hi", "--raw", *flags, "--seed", 7).out
    settings = {"temperature": 1.5, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "max_new_tokens": 20}
    model, prompt = torchwick.load(folder), torch.tensor([tokenizer.encode("Hi")], device="webgpu")
    torch.manual_seed(7)
    assert reply == tokenizer.decode(model.generate(prompt, do_sample=True, **settings)[0, 2:]) + "\n"


def test_chat_keeps_its_cache_and_survives_a_prompt_that_is_too_long(command, folder, expected, monkeypatch):
    prefilled = prefilled_counts(monkeypatch)
    typed = ["One\\", "line", "x" * 300, "", "Two", "/clear", "Three", "/exit", "Unread"]
    output = command("chat", folder, "--max-new-tokens", 8, stdin="\n".join(typed))

    first = expected("u:One\nline;a:")
    replies = [first, expected(f"u:One\nline;a:{first};u:Two;a:"), expected("u:Three;a:")]
    assert output.out == "\n> . {}\n\n> \n> \n> {}\n\n> \n> {}\n\n> ".format(*replies)
    assert "no room in a context of 200" in output.err
    assert output.err.count("tok/s") == 3
    assert prefilled[1] == 1 + len(";u:Two;a:")


def test_streaming_never_splits_a_character(tokenizer, capsys):
    printer, pieces = Printer(tokenizer, [1, 2]), []
    for token in tokenizer.encode("é 世🙂!"):
        printer.put(token)
        pieces.append(capsys.readouterr().out)
    assert [piece for piece in pieces if piece] == list("é 世🙂!")


def test_bench_reports_json_for_random_weights(command, folder):
    sizes = ["--prompt-tokens", 16, "--new-tokens", 40, "--repeats", 1]
    figures = json.loads(command("bench", folder / "config.json", "--random", "--json", *sizes).out)
    assert figures["adapter"] == torch.webgpu.get_device_name()
    assert figures["peak_memory_bytes"] >= (folder / "model.safetensors").stat().st_size
    assert {"prefill_tokens_per_second", "decode_tokens_per_second", "bandwidth_share"} <= figures.keys()
    assert figures["path"] == "fast"


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl"])
@pytest.mark.slow_except("qwen3.5")
def test_bench_takes_the_config_of_a_vision_model(command, tmp_path, monkeypatch, name):
    monkeypatch.setattr("torchwick._cli.bench._WARM_UP_SECONDS", 0)
    vision_model(name).config.save_pretrained(tmp_path)
    sizes = "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1
    assert json.loads(command("bench", tmp_path, "--random", *sizes, "--json").out)["path"] == "fast"


@pytest.mark.filterwarnings("ignore::torchwick.SlowLoopWarning")
def test_bench_reports_the_slow_path(command, tmp_path, monkeypatch):
    monkeypatch.setattr("torchwick._cli.bench._WARM_UP_SECONDS", 0)
    tiny_model("Llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}).save_pretrained(
        tmp_path
    )
    output = command("bench", tmp_path, "--prompt-tokens", 4, "--new-tokens", 2, "--repeats", 1).out
    assert output.splitlines()[1].split()[:2] == ["path", "slow"]


@pytest.mark.parametrize("flag", [["--temperature", "nan"], ["--top-p", 1.5], ["--top-k", -1], ["--max-new-tokens", 0]])
def test_an_invalid_value_is_refused_before_loading(command, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        command("generate", "unused", "Hi", *flag)
    assert f"argument {flag[0]}: {flag[1]} is not" in capsys.readouterr().err


@pytest.mark.parametrize(("prompt", "message"), [(" ", "empty"), ("x" * 300, "305 tokens"), ("\udcff", "encode")])
def test_a_bad_prompt_gets_a_message(command, folder, prompt, message):
    with pytest.raises(SystemExit, match=message):
        command("generate", folder, prompt)


def test_a_truncated_checkpoint_gets_a_message(command, reference, tmp_path):
    reference.save_pretrained(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-999])
    with pytest.raises(SystemExit, match="truncated"):
        command("generate", tmp_path, "Hi")


def test_a_checkpoint_that_lacks_a_tensor_is_refused(command, reference, tmp_path):
    reference.save_pretrained(
        tmp_path, state_dict={name: value for name, value in reference.state_dict().items() if "up_proj" not in name}
    )
    with pytest.raises(SystemExit, match="lacks 2 of the model's tensors"):
        command("generate", tmp_path, "Hi")


def test_a_model_too_large_gets_a_message(command, tmp_path):
    transformers.LlamaConfig(vocab_size=2**30, hidden_size=2**12).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match="out of memory"):
        command("bench", tmp_path, "--random")


def test_an_unknown_model_ends_the_process_without_a_traceback():
    done = run_python("from torchwick._cli import main; main()", "generate", "nobody/nothing", "Hi", HF_HUB_OFFLINE="1")
    assert (done.returncode, done.stdout) == (1, "")
    assert "torchwick: cannot load nobody/nothing" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--version"], 0, "torchwick 0."),
        (["chat", "--help"], 0, "--temperature"),
        (["generate", "absent.gguf", "Hi"], 1, "absent.gguf: No such file"),
        (["bench", "~/absent/folder"], 1, "absent/folder: No such file"),
    ],
)
def test_quick_answers_do_not_wait_for_torch(arguments, status, text):
    code = """
        import sys
        from importlib.metadata import entry_points
        sys.modules["torch"] = None
        entry_points(group="console_scripts")["torchwick"].load()()
    """
    done = run_python(code, *arguments)
    assert done.returncode == status
    assert text in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("extra", "reply"),
    [
        ([("<|im_end|>", gguf.TokenType.USER_DEFINED)], "ok"),
        ([("<end_of_turn>", gguf.TokenType.NORMAL)], "ok"),
        ([("<|end|>", gguf.TokenType.CONTROL)], "ok"),
        ([(text, gguf.TokenType.CONTROL) for text in ("<|end|>", "<|return|>", "<|call|>")], "ok!"),
    ],
)
def test_a_gguf_reply_ends_where_llama_cpps_does(command, tmp_path, extra, reply):
    path = saved_as_gguf(tmp_path / "a.gguf", reciter([WORD, FIRST_EXTRA, ord("!")]), extra)
    assert command("generate", path, "x", "--max-new-tokens", 3).out == reply + "\n"


@pytest.mark.parametrize(("end", "roles"), [("<stop>", {"eos_token": "<stop>"}), ("<|eot_id|>", {})])
def test_a_reply_ends_at_a_token_that_only_the_tokenizer_knows(command, tmp_path, end, roles):
    tokenizer = byte_tokenizer(end, **roles)
    model = reciter(tokenizer.encode(f"ok{end}!"), eos_token_id=280)
    assert command("generate", saved(tmp_path, model, tokenizer), "x", "--max-new-tokens", 8).out == "ok\n"


def test_broken_characters_do_not_stop_a_stream(command, tmp_path):
    path = saved_as_gguf(tmp_path / "a.gguf", reciter([ord("\n"), 0xF0, 0x9F, WORD, 0xE4]))
    assert command("generate", path, "x", "--max-new-tokens", 5).out == "\n\ufffd\ufffdok\ufffd\n"


def test_a_template_may_loop_over_tools_and_its_own_error_is_one_message(command, reference, expected, tmp_path):
    saved(tmp_path, reference, byte_tokenizer(template="{% for tool in tools %}{{ tool }}{% endfor %}" + TEMPLATE))
    assert command("generate", tmp_path, "Hi", "--max-new-tokens", 8).out == expected("u:Hi;a:") + "\n"
    (tmp_path / "chat_template.jinja").write_text("{{ 1 // 0 }}")
    with pytest.raises(SystemExit, match=r"^torchwick: the model's chat template"):
        command("generate", tmp_path, "Hi")


def test_text_as_windows_saves_it(command, reference, expected, tmp_path):
    for file in [*saved(tmp_path, reference).glob("*.json"), tmp_path / "chat_template.jinja"]:
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    reply = expected("u:One\nTwo;a:")
    assert command("generate", tmp_path, "-", "--max-new-tokens", 8, stdin="\ufeffOne\r\nTwo").out == reply + "\n"
    assert reply in command("chat", tmp_path, "--max-new-tokens", 8, stdin="\ufeffOne\\\r\nTwo\r\n").out


@pytest.mark.parametrize(
    ("name", "stored", "settings"),
    [
        ("generate", {}, {"temperature": 0}),
        ("chat", {}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p_last": 0.05}),
        ("chat", {"temp": 0.5, "min_p": 0.0}, {"temperature": 0.5, "top_k": 40, "min_p_last": 0}),
        ("chat", {"temp": 0.0}, {"temperature": 0}),
    ],
)
def test_chat_samples_as_llama_cpp_where_a_file_does_not_say(command, tmp_path, monkeypatch, name, stored, settings):
    def store(writer):
        writer.add_chat_template(TEMPLATE)
        for key, value in stored.items():
            writer.add_float32(f"general.sampling.{key}", value)

    used, reply = [], core.Conversation.reply
    monkeypatch.setattr(core.Conversation, "reply", lambda *given: used.append(given[1].sampling) or reply(*given))
    path = saved_as_gguf(tmp_path / "a.gguf", reciter([WORD]), adjust=store)
    command(name, path, *["Hi"] * (name == "generate"), "--max-new-tokens", 1, stdin="Hi")
    assert {name: getattr(used[0], name) for name in settings} == pytest.approx(settings)


def test_progress_shows_only_while_shaders_compile(capsys):
    x = torch.ones(3, device="webgpu")
    for forgets in (True, False):
        if forgets:
            native.forget_shaders()
        with shader_progress():
            x.sin()
            time.sleep(0.6)
        assert ("Compiling shaders: 1" in capsys.readouterr().err) == forgets


@pytest.mark.parametrize("arguments", [["--help"], ["a/b", "--port", "1", "-h"]])
def test_serves_help_names_our_flags_without_waiting_for_vllm(arguments):
    code = "import sys; sys.modules['torch'] = None; from _torchwick_startup.command import main; main()"
    done = run_python(code, "serve", *arguments)
    assert {"--max-memory", "--cache-dtype", "--quantize", "--draft", "--verbose"} <= set(done.stdout.split())
