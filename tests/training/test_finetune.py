"""`torchwick finetune` and `torchwick convert`."""

import json
import os
import re
import signal

import pytest
import safetensors.torch
import torch
import torchwick
import transformers
from torchwick._extension import native
from torchwick._training import data, fitting

from tests.support.checkpoints_on_disk import TEMPLATE, byte_tokenizer, saved, saved_as_gguf
from tests.support.families import text_model
from tests.support.helpers import DEVICE, assert_same, run_python, tiny_model

peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"Say {number}"},
            {"role": "assistant", "content": "é" * (1 + number % 3)},
        ]
    }
    for number in range(16)
]


@pytest.fixture(autouse=True)
def as_before(monkeypatch):
    """The command changes these for its whole process."""
    monkeypatch.setattr("torchwick._patches.transformers._trainer_is_enabled", False)
    level = transformers.logging.get_verbosity()
    yield
    transformers.logging.set_verbosity(level)
    pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    return tiny_model("Llama", vocab_size=288, intermediate_size=64, num_hidden_layers=1)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("base"), llama())


@pytest.fixture
def chats(tmp_path):
    (file := tmp_path / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in CHATS))
    return file


def weights_in(folder):
    return list(safetensors.torch.load_file(folder / "adapter_model.safetensors").values())


def test_an_adapter_learns_keeps_its_base_and_becomes_a_gguf_file(command, base, chats, tmp_path):
    adapter, file = tmp_path / "adapter", tmp_path / "tuned.gguf"
    flags = "--quantize", "q4_0", "--steps", 6, "--learning-rate", 0.01, "--eval-data", chats
    printed = command("finetune", base, chats, adapter, *flags)
    assert "16 examples, of which 0 are cut short" in printed.err and "tokens/s" in printed.err
    before, after = map(float, re.search(r"from (\S+) to (\S+)\.\n", printed.out).groups())
    assert after < 0.8 * before
    assert not [each for each in os.listdir(adapter) if each.startswith(("checkpoint", "finetune"))]
    model = torchwick.load(adapter)
    assert native.block_format(model.model.layers[0].mlp.up_proj.base_layer.weight) == "Q4_0"
    peft.PeftModel.from_pretrained(llama(), adapter, torch_device="cpu")

    assert 50 < int(re.search(r"kept (\d+)%", command("convert", adapter, file).out)[1]) < 150
    assert native.block_format(torchwick.load(file).model.layers[0].mlp.up_proj.weight) == "Q4_0"
    assert 97 < int(re.search(r"kept (\d+)%", command("convert", adapter, file, "--quantize", "q8_0").out)[1]) < 103
    with pytest.raises(SystemExit, match="is not an empty folder"):
        command("finetune", base, chats, adapter)


def test_a_resumed_run_equals_an_unbroken_one_with_another_batch(command, base, chats, tmp_path, monkeypatch):
    from torchwick._training.trainer import Watcher

    flags = "--steps", 3, "--learning-rate", 0.01
    command("finetune", base, chats, tmp_path / "whole", *flags)
    monkeypatch.setattr(fitting, "choose", lambda *_: fitting.Choice(batch=4, checkpoints=True, offloads=True))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Watcher, "on_step_begin", lambda *_, **__: signal.raise_signal(signal.SIGINT), raising=False)
        command("finetune", base, chats, tmp_path / "broken", *flags)
    for more, refusal in (((), "pass --resume"), (("--resume", "--rank", 4), "had another rank")):
        with pytest.raises(SystemExit, match=refusal):
            command("finetune", base, chats, tmp_path / "broken", *flags, *more)
    command("finetune", base, chats, tmp_path / "broken", *flags, "--resume")
    assert_same(weights_in(tmp_path / "broken"), weights_in(tmp_path / "whole"), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gguf", "mixture"])
def test_other_bases(command, chats, tmp_path, kind):
    if kind == "gguf":
        source = saved_as_gguf(
            tmp_path / "base.gguf", llama(), kind="Q4_1", adjust=lambda file: file.add_chat_template(TEMPLATE)
        )
    else:
        source = saved(tmp_path / "base", text_model("qwen3.5-moe", torch.bfloat16, vocab_size=288))
    command("finetune", source, chats, tmp_path / "adapter", "--epochs", 1)
    assert all(each.any() for each in weights_in(tmp_path / "adapter"))
    command("generate", tmp_path / "adapter", "Say 1", "--max-new-tokens", 2)
    if kind == "gguf":
        command("convert", tmp_path / "adapter", tmp_path / "tuned.gguf")
        assert (tmp_path / "tuned.gguf").stat().st_size < 1.2 * source.stat().st_size


@pytest.mark.slow
def test_a_text_that_cannot_fit_is_refused_with_a_length_that_does(base, tmp_path):
    (text := tmp_path / "long.txt").write_text("word " * 400)
    code = "from torchwick._cli import main; main()"
    arguments, limit = ("finetune", base, text, tmp_path / "adapter"), {"TORCHWICK_MEMORY_LIMIT": str(12 * 2**20)}
    length = re.search(
        r"has 2\d\d\d tokens.*--max-length (\d+) would fit", run_python(code, *arguments, **limit).stderr
    )[1]
    assert not (tmp_path / "adapter").exists()
    result = run_python(code, *arguments, "--max-length", length, **limit)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_trls_own_trainer_packs_a_hybrids_examples(tmp_path):
    examples = pytest.importorskip("datasets").Dataset.from_dict({"text": ["one", "and two", "three or more"]})
    losses = []
    for packs in (False, True):
        model, tokenizer = (
            torchwick.optimize(text_model("qwen3.5", vocab_size=288)),
            byte_tokenizer("<e>", eos_token="<e>"),
        )
        settings = trl.SFTConfig(tmp_path, max_steps=1, packing=packs, bf16=False, report_to="none", save_strategy="no")
        torchwick.enable_trainer()
        losses.append(trl.SFTTrainer(model, settings, None, examples, processing_class=tokenizer).train().training_loss)
    assert losses[1] == pytest.approx(losses[0], 1e-4)


def learned(examples, tokenizer):
    return [tokenizer.decode([label for label in each.labels if label != data.IGNORED]) for each in examples]


def test_only_the_assistants_turns_are_learned_as_a_chat_would_prompt_them():
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    start = "{% for m in messages %}{{ m.role[0] }}:"
    end = "{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
    for middle, expected in (
        ("", ["b;d;"]),
        ("{% if loop.last and m.role == 'assistant' %}~{% endif %}", ["~b;", "~d;"]),
    ):
        tokenizer = byte_tokenizer(template=start + middle + end)
        assert learned(data.examples_of([data.Record("", {"messages": turns})], tokenizer), tokenizer) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"prompt": "1,", "completion": "x\\ny"}\n\n{"prompt": "2", "completion": "é"}\n\n'),
        ("a.json", '[{"prompt": "1,", "completion": "x\\ny"},\n{"prompt": "2", "completion": "é"}]'),
        ("a.CSV", 'prompt,completion\n"1,","x\ny"\n\n2,é\n,\n'),
        ("a.csv", 'Prompt; Completion\n1,; "x\ny"\n2; é\n'),
        ("a.parquet", None),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    if text is None:
        table = pytest.importorskip("datasets").Dataset.from_dict({"prompt": ["1,", "2"], "completion": ["x\ny", "é"]})
        table.to_parquet(tmp_path / name)
    else:
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    tokenizer = byte_tokenizer("<end>", eos_token="<end>")
    examples = data.examples_of(data.read(str(tmp_path / name)), tokenizer)
    assert learned(examples, tokenizer) == [each + tokenizer.eos_token for each in ("x\ny", "é")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": ', "is not JSON"),
        ('{"question": "a"}', "needs `messages`"),
        ('{"text": 5}', "is not text"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no message from the assistant"),
        ('{"messages": [{"role": "assistant"}]}', "message 1 needs"),
        ('{"messages": [{"role": "bot", "content": "a"}]}', "message 1 needs"),
    ],
)
def test_a_bad_record_is_named_before_the_model_loads(command, base, tmp_path, line, message):
    (file := tmp_path / "bad.jsonl").write_text(f'{{"text": "fine"}}\n\n{line}\n')
    with pytest.raises(SystemExit, match=f"bad.jsonl, line 3.*{message}"):
        command("finetune", base, file, tmp_path / "adapter")
    assert torch.webgpu.stats()["bytes_uploaded"] == 0 and not (tmp_path / "adapter").exists()


def test_an_adapter_that_a_program_saves_loads_as_the_model_that_was_trained(base, tmp_path):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    trained = peft.get_peft_model(torchwick.load(base, torch.bfloat16, quantize="q4_0"), config).eval()
    trained.save_pretrained(tmp_path / "first")
    torchwick.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    tokens = torch.tensor([[5, 6, 7]], device=DEVICE)
    assert_same(torchwick.load(tmp_path / "second")(tokens).logits, trained(tokens).logits.cpu(), 0)
    assert torchwick.load(tmp_path / "second", torch.float32).dtype == torch.float32
