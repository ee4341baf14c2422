import io
import json
import sys

import pytest
import tokenizers
import torch
import transformers
from helpers import run_python, stat, tiny_model
from torchwick._cli import main
from torchwick._cli.replies import Printer
from torchwick._hf.decoder import Decoder

TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }};{% endfor %}"
    "a:{% if enable_thinking is false %}hush{% endif %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte, so that most characters take several."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def reference():
    """Its vocabulary is the printable ASCII characters and a few more."""
    model = tiny_model("Llama", vocab_size=256, max_position_embeddings=200)
    model.lm_head.weight.data[94:] = 0
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reference, tokenizer):
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def expected(reference, tokenizer):
    def continuation(text):
        prompt = torch.tensor([tokenizer.encode(text)])
        tokens = reference.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8)
        return tokenizer.decode(tokens[0, prompt.shape[1] :])

    return continuation


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["torchwick", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        capsys.readouterr()
        main()
        return capsys.readouterr()

    return run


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


def test_chat_keeps_its_cache_and_survives_a_prompt_that_is_too_long(command, folder, expected, monkeypatch):
    prefilled, prefill = [], Decoder._prefill
    monkeypatch.setattr(
        Decoder, "_prefill", lambda self, chunk: prefilled.append(chunk.numel()) or prefill(self, chunk)
    )
    typed = ["One\\", "line", "x" * 300, "", "Two", "/clear", "Three", "/exit", "Unread"]
    output = command("chat", folder, "--max-new-tokens", 8, stdin="\n".join(typed))

    first = expected("u:One\nline;a:")
    replies = [first, expected(f"u:One\nline;a:{first};u:Two;a:"), expected("u:Three;a:")]
    assert output.out == "\n> . {}\n\n> \n> \n> {}\n\n> \n> {}\n\n> ".format(*replies)
    assert "no room in a context of 200" in output.err
    assert output.err.count("tok/s") == 3
    assert prefilled[1] == 1 + len(";u:Two;a:")


def test_streaming_never_splits_a_character(tokenizer, capsys):
    printer, pieces = Printer(tokenizer), []
    printer.put(torch.tensor([[1, 2]]))
    for token in tokenizer.encode("é 世🙂!"):
        printer.put(torch.tensor([token]))
        pieces.append(capsys.readouterr().out)
    assert [piece for piece in pieces if piece] == list("é 世🙂!")


def test_bench_reports_json_for_random_weights(command, folder):
    sizes = ["--prompt-tokens", 16, "--new-tokens", 40, "--repeats", 1]
    figures = json.loads(command("bench", folder / "config.json", "--random", "--json", *sizes).out)
    assert figures["adapter"] == torch.webgpu.get_device_name()
    assert figures["peak_memory_bytes"] >= (folder / "model.safetensors").stat().st_size
    assert {"prefill_tokens_per_second", "decode_tokens_per_second", "bandwidth_share"} <= figures.keys()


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
