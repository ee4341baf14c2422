"""The chat page, used as a visitor would."""

import contextlib
import shutil

import pytest
import torch
from torchwick._export import scripts

from tests.support.exports import (  # noqa: F401
    IMPATIENT,
    byte_tokenizer,
    cpu_tokens,
    expect,
    make_old,
    manifest_of,
    needs_chromium,
    needs_npm,
    sites,
)
from tests.support.helpers import tiny_model

pytestmark = [needs_chromium, needs_npm]

MARKUP = "<img src=x onerror=alert({})>"
# Like Qwen3's, it opens a reply in a way that later turns do not repeat.
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
MAX_LENGTH = 32


@pytest.fixture(scope="module")
def chat(sites):
    """Its name and half of its tokens are markup, and the rest are bytes."""
    tokenizer = byte_tokenizer([MARKUP.format(number) for number in range(255)], chat_template=TEMPLATE)
    model = tiny_model("Llama", vocab_size=512, num_hidden_layers=1, tie_word_embeddings=False)
    model.config.name_or_path = MARKUP.format("name")
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    # Every reply to "Hi" shows whether the page suppresses them.
    model.generation_config.suppress_tokens = cpu_tokens(model, tokenizer.encode("Hi<end>>"), 1)
    return model, tokenizer, sites.export(model, tokenizer=tokenizer, max_length=MAX_LENGTH)


def cpu_reply(model, tokenizer, text):
    messages = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return tokenizer.decode(cpu_tokens(model, prompt, MAX_LENGTH - len(prompt)), skip_special_tokens=True)


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def finish(page):
    page.get_by_role("button", name="Send").wait_for()


def reply_to(page, text):
    send(page, text)
    finish(page)
    return page.locator(".assistant").last.text_content()


def problem_on(page):
    return page.get_by_role("alert").filter(visible=True).text_content()


@pytest.fixture(scope="module")
def visit(sites, chat):
    requested = []
    sites.context.on("request", lambda request: requested.append(request.url))
    return sites.open(folder=chat[2]), requested


@pytest.fixture
def page(visit):
    visit[0].page.get_by_role("button", name="New chat").click()
    return visit[0].page


def test_a_reply_equals_the_cpus_and_stays_text(sites, chat, visit, page):
    model, tokenizer, _ = chat
    expected = cpu_reply(model, tokenizer, "<b>é</b>")
    assert "<img" in expected and "\N{REPLACEMENT CHARACTER}" in expected
    assert reply_to(page, "<b>é</b>") == expected
    assert page.title() == page.get_by_role("heading").text_content() == MARKUP.format("name")
    assert page.locator("img, b").count() == 0
    assert "a second" in page.locator("#status").text_content()
    assert visit[0].seen("dispatches") > 100
    assert len(visit[1]) > 10 and all(url.startswith(sites.server.url) for url in visit[1])


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.set_viewport_size({"width": 320, "height": 600})
    reply_to(page, "x" * 20)
    assert page.evaluate(
        "[...document.querySelectorAll('body *')].every((e) => e.getBoundingClientRect().right <= 320)"
    )
    assert page.evaluate("log.scrollWidth <= log.clientWidth && document.documentElement.scrollHeight <= 600")
    reds = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        reds.append(page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/))"))
    assert reds[0] > 200 and reds[1] < 50


def test_a_message_past_max_length_is_kept_and_a_shorter_one_works(chat, page):
    send(page, "x" * 40)
    assert problem_on(page) == "The text has 42 tokens, and with its reply it must fit in 32."
    expect(page.get_by_label("Message")).to_have_value("x" * 40)
    assert reply_to(page, "Hi") == cpu_reply(*chat[:2], "Hi")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_reply_that_is_cut_at_max_length_says_so_and_points_to_new_chat(page):
    reply_to(page, "x" * 26)
    expect(page.get_by_text("This reply was cut off")).to_contain_text("Press New chat")
    send(page, "And?")
    assert problem_on(page).endswith("it must fit in 32. Press New chat to start again.")


@pytest.mark.slow
def test_a_lost_device_is_reported_and_loading_again_mends_it(chat, page):
    reply_to(page, "Hi")
    page.get_by_role("button", name="New chat").click()
    page.evaluate("seen.devices.at(-1).destroy()")
    send(page, "Hi")
    assert problem_on(page) == "The connection to the GPU was lost. Load the model again."
    page.get_by_role("button", name="Load the model again").click()
    assert reply_to(page, "Hi") == cpu_reply(*chat[:2], "Hi")


# WebGPU cannot be made to run out of memory without harm to this machine.
_NO_MEMORY = """{
  const { createBuffer, popErrorScope } = GPUDevice.prototype;
  let hasFailed = false;
  GPUDevice.prototype.createBuffer = function (asked) { hasFailed = true; return createBuffer.call(this, asked); };
  const scopes = [], { pushErrorScope } = GPUDevice.prototype;
  GPUDevice.prototype.pushErrorScope = function (kind) { scopes.push(kind); return pushErrorScope.call(this, kind); };
  GPUDevice.prototype.popErrorScope = function () {
    const own = popErrorScope.call(this);
    return scopes.pop() === "out-of-memory" && hasFailed ? Promise.resolve(new GPUOutOfMemoryError("")) : own;
  };
}"""


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("delete Navigator.prototype.gpu;", "This browser has no WebGPU"),
        ("GPU.prototype.requestAdapter = async () => null;", "This browser has no WebGPU"),
        (_NO_MEMORY, "The GPU has too little free memory for this model."),
    ],
    ids=["no-webgpu", "no-adapter", "no-memory"],
)
def test_a_browser_that_cannot_run_it_is_told_before_the_weights_come(sites, chat, script, message):
    folder = sites.copy_of(chat[2])
    page = sites.open(folder=folder, script=script).page
    assert problem_on(page).startswith(message)
    expect(page.get_by_role("button", name="Load the model again")).to_be_enabled()
    assert not any(f"{folder.name}/data/weights" in path for path in sites.server.requests)


# The rest of the page's behaviour needs no shaders. This runtime's replies are what the test says, when it says so.
_SCRIPTED = """
export const load = async () => ({
  name: "Scripted", variant: "core", destroy() {},
  async *generate(messages, { signal }) {
    (window.asked ??= []).push(messages);
    for (let piece; !piece?.finishReason; yield piece) {
      piece = await new Promise((resolve) => [window.say = resolve, signal.onabort = () => resolve()]);
      if (!piece) return;
      if (piece.error) throw new Error(piece.error);
    }
  },
});"""


def write_scripted_site(folder):
    scripts.write_scripts(folder, with_chat_page=True)
    (folder / "torchwick.js").write_text(_SCRIPTED)
    return folder


@pytest.fixture(scope="module")
def scripted_site(sites):
    return write_scripted_site(sites.new_folder())


@pytest.fixture
def scripted(sites, scripted_site):
    with contextlib.closing(sites.open(folder=scripted_site).page) as page:
        page.get_by_text("Ready").wait_for()
        yield page


def say(page, text, **others):
    page.evaluate("(piece) => say(piece)", {"token": 1, "text": text, **others})
    page.locator(".assistant").last.get_by_text(text.strip()).wait_for()


def test_a_double_click_does_one_thing_and_the_box_keeps_the_focus(scripted):
    box = scripted.get_by_label("Message")
    box.fill("Hi")
    scripted.get_by_role("button", name="Send").dblclick()
    say(scripted, "Hello")
    expect(box).to_be_focused()
    box.fill("Not yet")
    scripted.get_by_role("button", name="Stop").dblclick()
    finish(scripted)
    expect(box).to_be_focused()
    assert scripted.locator("#log p").all_text_contents() == ["Hi", "Hello"] and box.input_value() == "Not yet"


def test_after_a_failure_the_model_can_be_loaded_again_and_the_conversation_goes_on(scripted):
    send(scripted, "One")
    say(scripted, "First", finishReason="stop")
    send(scripted, "Two")
    scripted.evaluate("say({ error: 'The GPU was lost.' })")
    assert problem_on(scripted) == "The GPU was lost."
    scripted.get_by_role("button", name="Load the model again").click()
    scripted.get_by_role("button", name="Send").click()
    expect(scripted.get_by_role("alert")).to_be_hidden()
    assert scripted.evaluate("asked.at(-1).map(({ content }) => content)") == ["One", "First", "Two"]


def test_the_enter_that_confirms_a_composition_sends_nothing(scripted):
    box = scripted.get_by_label("Message")
    box.fill("你好")
    for fields in ({"keyCode": 229}, {"isComposing": True}):
        box.dispatch_event("keydown", {"key": "Enter", **fields})
    assert scripted.evaluate("window.asked") is None
    box.press("Enter")
    assert scripted.evaluate("asked") == [[{"role": "user", "content": "你好"}]]


@pytest.mark.parametrize("said", ["", "Half a"])
def test_new_chat_leaves_nothing_of_a_reply_in_progress(scripted, said):
    send(scripted, "Hi")
    if said:
        say(scripted, said)
    scripted.get_by_role("button", name="New chat").click()
    finish(scripted)
    for _ in range(2):
        expect(scripted.locator("#status")).to_have_text("Ready")
        assert scripted.locator("#log *").count() == 0 and scripted.get_by_label("Message").input_value() == ""
        scripted.reload()


def test_a_selection_survives_streaming_and_text_has_its_own_direction(scripted):
    send(scripted, "Hi")
    say(scripted, "שלום עולם")
    scripted.evaluate("{ const text = log.lastChild.firstChild; getSelection().setBaseAndExtent(text, 0, text, 4); }")
    say(scripted, " ועוד", finishReason="stop")
    finish(scripted)
    assert scripted.evaluate("String(getSelection())") == "שלום"
    assert scripted.evaluate("[...log.children].map((each) => getComputedStyle(each).direction)") == ["ltr", "rtl"]
    scripted.get_by_label("Message").fill("שלום")
    expect(scripted.get_by_label("Message")).to_have_css("direction", "rtl")


def test_a_reload_keeps_the_conversation_the_draft_and_what_was_cut(scripted):
    send(scripted, "<b>One</b>")
    say(scripted, "First", finishReason="length")
    send(scripted, "Two")
    say(scripted, "Second, so far")
    scripted.get_by_label("Message").fill("Three")
    before = scripted.locator("#log p").all_text_contents()
    scripted.reload()
    scripted.get_by_role("button", name="Send").click()
    assert scripted.locator("#log p").all_text_contents()[:5] == before and "cut off" in before[2]
    contents = scripted.evaluate("asked[0].map(({ content }) => content)")
    assert contents == ["<b>One</b>", "First", "Two", "Second, so far", "Three"]


def test_only_a_page_that_is_opened_as_a_file_says_so(sites, scripted_site):
    page = sites.open(script=IMPATIENT).page
    page.goto((scripted_site / "index.html").as_uri())
    expect(page.locator("#status")).to_contain_text("cannot be opened as a file")
    folder = sites.copy_of(scripted_site)
    sites.answer_in_part(folder, "chat.js", "silent from the start")
    with page.expect_request("**/chat.js*"):
        page.goto(f"{sites.server.url}{folder.name}/", wait_until="domcontentloaded")
    expect(page.locator("#status")).to_have_text("Loading…")
    page.evaluate("impatience()")
    expect(page.locator("#status")).to_contain_text("Reload the page")
    page.close()


def test_a_returning_visitor_gets_the_page_of_a_new_export(sites, scripted_site, tmp_path, monkeypatch):
    make_old(folder := sites.copy_of(scripted_site))
    sites.open(folder=folder).page.get_by_text("Ready").wait_for()
    web = shutil.copytree(scripts.web_folder(), tmp_path / "web", ignore=shutil.ignore_patterns("node_modules"))
    for name, old, new in [("chat.js", '"Ready"', '"Newer"'), ("index.html", "New chat", "Start over")]:
        (web / name).write_text((web / name).read_text().replace(old, new))
    monkeypatch.setattr(scripts, "web_folder", lambda: web)
    page = sites.open(folder=write_scripted_site(folder)).page
    page.get_by_text("Newer").wait_for()
    expect(page.get_by_role("button", name="Start over")).to_be_visible()
    assert page.evaluate("performance.getEntriesByType('navigation')[0].type") == "reload"


@pytest.mark.slow
def test_text_is_continued_a_whole_character_at_a_time(sites):
    """The model's next token is the next byte of this text."""
    tokenizer, text = byte_tokenizer(), "aé€😀"
    tokens = [*tokenizer.encode(text), tokenizer.eos_token_id]
    model = tiny_model("Llama", vocab_size=300, num_hidden_layers=1, tie_word_embeddings=False).requires_grad_(False)
    model.model.embed_tokens.weight[tokens] = 100 * torch.eye(64)[: len(tokens)]
    model.lm_head.weight[tokens[1:]] = 10 * torch.eye(64)[: len(tokens) - 1]
    tab = sites.loaded(sites.export(model, tokenizer=tokenizer, max_length=32))
    assert [piece["text"] for piece in tab.pieces("a")] == ["", "é", "", "", "€", "", "", "", "😀", ""]


@pytest.mark.slow
@pytest.mark.real_checkpoint
def test_a_trained_model_answers_is_stopped_and_keeps_its_cache(sites, command, checkpoint):
    folder = sites.new_folder()
    assert "http.server" in command("export", checkpoint, folder, "--quantize", "q8_0", "--max-length", 512).out
    assert all(2**20 < shard["bytes"] <= 64 * 2**20 for shard in manifest_of(folder)["shards"][:-1])
    tab = sites.open(folder=folder)
    send(tab.page, "What is the capital of France?")
    tab.page.locator(".assistant", has_text="Paris").wait_for()
    tab.page.get_by_role("button", name="Stop").click()
    finish(tab.page)
    assert len(tab.page.locator(".assistant").text_content()) < 50

    tab.page.evaluate("seen.readFrom = []")
    send(tab.page, "And of Italy?")
    tab.page.wait_for_function("() => seen.readFrom.length > 0")
    assert tab.seen("readFrom")[0] > 40
    tab.page.close()
