"""`--draft`."""

import json
import re

import pytest

from tests.support.chats import speaking_ascii
from tests.support.checkpoints_on_disk import byte_tokenizer, saved, saved_as_gguf
from tests.support.drafts import fixed_rounds  # noqa: F401 - a fixture.
from tests.support.helpers import stat, tiny_model
from tests.support.mtp_heads import add_to_checkpoint, checkpoint_tensors, with_head

SHORT = "--max-new-tokens", 40


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    model, head = with_head("qwen3.5", vocab_size=258)
    folder = saved(tmp_path_factory.mktemp("qwen"), speaking_ascii(model))
    return model, add_to_checkpoint(folder, checkpoint_tensors(head))


def test_every_kind_gives_the_same_reply_and_reports_its_share(command, qwen, monkeypatch):
    monkeypatch.setattr("_torchwick_startup._core.MOST_DRAFTS", 3)
    _, folder = qwen
    plain = command("generate", folder, "Hi", *SHORT, "--draft", "none")
    assert "drafts" not in plain.err
    for flags in ([], ["--draft", "mtp"], ["--draft", "lookup"], ["--draft", folder]):
        checked, accepted = stat("drafts_checked"), stat("drafts_accepted")
        drafted = command("generate", folder, "Hi", *SHORT, *flags)
        checked, accepted = stat("drafts_checked") - checked, stat("drafts_accepted") - accepted
        assert drafted.out == plain.out
        assert f"{accepted / checked:.0%} of {checked} drafts accepted" in drafted.err
    assert "drafts" not in command("generate", folder, "Hi", *SHORT, "--seed", 1).err


def test_a_chat_drafts_in_every_turn(command, qwen, monkeypatch):
    monkeypatch.setattr("_torchwick_startup._core.MOST_DRAFTS", 3)
    plain, drafted = (command("chat", qwen[1], *SHORT, *flags, stdin="Hi\nMore\n") for flags in (["--draft=none"], []))
    assert drafted.out == plain.out
    assert len(re.findall(r"[1-9]\d*% of \d+ drafts", drafted.err)) == 2


def test_a_drafter_that_cannot_serve(command, qwen, tmp_path):
    model, folder = qwen
    stranger = saved_as_gguf(tmp_path / "a.gguf", tiny_model("Llama", vocab_size=258))
    with pytest.raises(SystemExit, match="another vocabulary"):
        command("generate", folder, "Hi", "--draft", stranger)
    with pytest.raises(SystemExit, match="needs an MTP head"):
        command("generate", stranger, "Hi", "--draft", "mtp")
    with pytest.raises(SystemExit, match="--batch 1"):
        command("bench", folder, "--draft", "mtp", "--batch", 2)

    damaged = add_to_checkpoint(saved(tmp_path / "b", model, byte_tokenizer()), {"mtp.fc.weight": model.lm_head.weight})
    reply = command("generate", damaged, "Hi", "--max-new-tokens", 2)
    assert "going on without drafts" in reply.err
    assert "[2 tokens" in reply.err


def test_bench_times_a_round_of_a_random_head(command, qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("torchwick._cli.bench._WARM_UP_SECONDS", 0)
    monkeypatch.setattr("_torchwick_startup._core.MOST_DRAFTS", 3)
    config = json.loads((qwen[1] / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sizes = "--prompt-tokens", 8, "--new-tokens", 16, "--repeats", 1
    figures = json.loads(command("bench", tmp_path, "--random", "--json", *sizes).out)["drafts"]
    assert (figures["kind"], figures["round_drafts"]) == ("mtp", 3)
    assert figures["accepted_share"] < 0.5
    assert figures["round_in_steps"] > 0
    assert "% accepted)\na round" in command("bench", qwen[1], *sizes).out
