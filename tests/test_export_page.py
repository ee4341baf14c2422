"""The chat page, used as a visitor would."""

import pytest
import torch
from exports import byte_tokenizer, cpu_tokens, manifest_of, needs_chromium, needs_npm, sites  # noqa: F401
from helpers import tiny_model
from playwright.sync_api import expect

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
    return model, tokenizer, sites.export(model, tokenizer=tokenizer, max_length=MAX_LENGTH)


def cpu_reply(model, tokenizer, text, max_length=MAX_LENGTH):
    messages = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return tokenizer.decode(cpu_tokens(model, prompt, max_length - len(prompt)), skip_special_tokens=True)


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


_TOKENS_OF_MESSAGES = """async ([chatTemplate, messages]) => {
  const [{ Files }, { loadTokenizer }] = [await import("./runtime/files.js"), await import("./runtime/text.js")];
  const files = new Files(".");
  const { tokenizer } = (await files.manifest()).text;
  return (await loadTokenizer({ ...tokenizer, chatTemplate }, files)).ofMessages(messages, true);
}"""


@pytest.mark.parametrize(
    ("template", "content"),
    [
        ("{% if tools is not none %}Call a tool. {% endif %}{{ messages[0].content }}", "Hi"),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", [{"type": "text", "text": "Hi"}]),
        ("User: {{ messages[0].content[0].text }}", [{"type": "text", "text": "Hi"}]),
    ],
)
def test_a_template_is_filled_as_transformers_fills_it(chat, page, template, content):
    options = {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
    expected = chat[1].apply_chat_template([{"role": "user", "content": content}], **options)
    assert page.evaluate(_TOKENS_OF_MESSAGES, [template, [{"role": "user", "content": "Hi"}]]) == expected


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


def test_a_missing_or_damaged_shard_is_named_and_never_kept(sites, chat):
    # So short a text needs few shaders, which each try compiles.
    folder = sites.export(chat[0], tokenizer=chat[1], max_length=8)
    path = manifest_of(folder)["shards"][0]["path"]
    whole = (folder / path).read_bytes()
    (folder / path).unlink()
    page = sites.open(folder=folder).page
    assert problem_on(page) == f"{path} could not be downloaded: status 404."
    for content in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:100]):
        (folder / path).write_bytes(content)
        page.get_by_role("button", name="Load the model again").click()
        assert problem_on(page).startswith(f"{path} is damaged")
    (folder / path).write_bytes(whole)
    page.get_by_role("button", name="Load the model again").click()
    assert reply_to(page, "Hi") == cpu_reply(*chat[:2], "Hi", max_length=8)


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
