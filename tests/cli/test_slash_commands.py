"""A chat's commands, and what it does on a terminal."""

import io
import json
import os
import stat
import sys

import pytest

from tests.support.chats import drawn, replies_in, saved_with_processor, speaking_ascii
from tests.support.checkpoints_on_disk import byte_tokenizer, reciter, saved
from tests.support.helpers import run_python, tiny_model

SHORT = "--max-new-tokens", 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("model"), speaking_ascii(tiny_model("Llama", vocab_size=256)))


@pytest.fixture
def chat(command, folder):
    return lambda *lines, flags=(): command("chat", folder, *SHORT, *flags, stdin="\n".join(map(str, lines)))


def test_a_command_is_answered_and_never_sent(chat):
    output = chat("/help", "/claer", "/", "/save", "/clear now", "/think maybe", "/bye", "Unread")
    assert not replies_in(output)
    for answer in ("/load FILE", "Did you mean /clear?", "Usage: /save FILE", "Usage: /clear", "on or off"):
        assert answer in output.err


@pytest.mark.parametrize(("typed", "sent"), [("/usr/bin is what?", "/usr/bin is what?"), ("//help", "/help")])
def test_a_message_may_start_with_a_slash(command, chat, folder, typed, sent):
    assert replies_in(chat(typed)) == replies_in(command("generate", folder, sent, *SHORT))


def test_system_and_think_do_what_their_flags_do(chat):
    plain, changed = replies_in(chat("Hi")), replies_in(chat("Hi", flags=["--system", "Be kind", "--no-think"]))
    output = chat("/system Be kind", "/think off", "Hi", "/clear", "/system", '/system ""', "/think", "Hi")
    assert replies_in(output) == changed + plain
    assert changed != plain
    assert output.err.count("System prompt: Be kind") == 2


def test_a_model_that_cannot_think_says_so(command, tmp_path):
    saved(tmp_path, tiny_model("Llama", vocab_size=256), byte_tokenizer(template="{{ messages[-1].content }}"))
    assert "cannot turn thinking on" in command("generate", tmp_path, "Hi", "--think", *SHORT).err
    assert "cannot turn thinking off" in command("chat", tmp_path, stdin="/think off").err


def test_a_saved_chat_goes_on_as_if_it_had_never_ended(chat, tmp_path):
    file = tmp_path / "my chät.json"
    whole = chat("/system Be kind", "/think off", f"/save {file}", "Öne", f"/save '{file}'", "Two")
    assert replies_in(chat("Other", f"/load {file}", "Two"))[1] == replies_in(whole)[1]
    file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert replies_in(chat(f"/load {file}", "Two")) == replies_in(whole)[1:]


def test_a_saved_chat_has_its_pictures(command, tmp_path):
    folder, red = saved_with_processor(tmp_path / "model", "qwen3.5"), drawn(tmp_path / "red.png", "red")
    whole = command("chat", folder, *SHORT, "--image", red, stdin=f"One\n/save {tmp_path}/a\nTwo")
    red.unlink()
    assert replies_in(command("chat", folder, *SHORT, stdin=f"/load {tmp_path}/a\nTwo")) == replies_in(whole)[1:]


def test_bad_files_lose_nothing(chat, tmp_path):
    good = {"format": "torchwick-chat", "version": 1, "messages": []}
    bad = [[], good | {"version": 2}, good | {"seed": 1}, good | {"messages": [{"role": "user", "content": 1}]}]
    for number, text in enumerate(["my notes", *map(json.dumps, bad)]):
        (tmp_path / str(number)).write_text(text)
    attempts = [*(f"/load {tmp_path / str(n)}" for n in range(6)), f"/save {tmp_path}/0", f"/save {tmp_path}/no/folder"]
    output = chat("One", *attempts, "Two")
    assert output.err.count("The conversation is as it was") == len(attempts)
    assert replies_in(output) == replies_in(chat("One", "Two"))
    assert (tmp_path / "0").read_text() == "my notes"


def test_on_a_terminal_thinking_is_dimmed_and_a_reply_cannot_give_orders(command, tmp_path, monkeypatch):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    saved(tmp_path, reciter(tokenizer.encode("<think>hm</think>\x1bok")), tokenizer)
    arguments = "generate", tmp_path, "x", "--max-new-tokens", 7
    assert command(*arguments).out == "<think>hm</think>\x1bok\n"
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: True)
    dimmed = "".join(f"\x1b[2m{each}\x1b[22m" for each in ("<think>", "h", "m", "</think>"))
    assert command(*arguments).out == dimmed + "\ufffdok\n"


def test_noise_does_not_reach_the_screen(folder):
    code = """
        import logging, os, warnings
        from _torchwick_startup.chat import generate
        from _torchwick_startup.command import main
        usual = generate.generate

        def noisy(options):
            os.write(2, b"a driver's noise")
            logging.warning("a library's noise")
            warnings.warn("more noise", FutureWarning)
            usual(options)

        generate.generate = noisy
        main()
    """
    done = run_python(code, "generate", str(folder), "Hi", *map(str, SHORT))
    assert "noise" not in done.stderr
    assert "[6 tokens" in done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs a terminal")
def test_a_paste_is_one_message_and_a_private_history_lasts(command, folder, tmp_path):
    pexpect, expected = pytest.importorskip("pexpect"), command("generate", folder, "One\nTwo", *SHORT).out.strip()
    variables = {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path), "TORCHWICK_PLAN_CACHE": str(tmp_path / "plans")}
    arguments = ["-c", "from _torchwick_startup.command import main; main()", "chat", str(folder), *map(str, SHORT)]
    # The second run goes up past /bye in the history.
    for keys in ("\x1b[200~One\rTwo\x1b[201~\r", "\x1b[A\x1b[A\r"):
        with pexpect.spawn(
            sys.executable, arguments, env=os.environ | variables, encoding="utf-8", timeout=120
        ) as chat:
            chat.logfile_read = screen = io.StringIO()
            for typed, answer in ((keys, "the first after"), ("/bye\r", pexpect.EOF)):
                chat.expect(r"\x1b\[\?2004h.*> ")
                chat.send(typed)
                chat.expect(answer)
        assert screen.getvalue().count("the first after") == 1
        assert expected in screen.getvalue()
    assert stat.S_IMODE((tmp_path / "torchwick" / "history").stat().st_mode) == 0o600
