"""Exported folders in Chromium. Its software adapter, SwiftShader, stands in for each kind of GPU."""

import itertools
import json
import os
import shutil
import warnings

import pytest
import torch
import torchwick
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_playwright = pytest.importorskip("playwright.sync_api")

from chromium import Server, browser_context  # noqa: E402

Error, expect = _playwright.Error, _playwright.expect

needs_chromium = pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium")
needs_npm = pytest.mark.skipif(shutil.which("npm") is None, reason="needs npm")


def _pretending(interface, field, value):
    return f"Object.defineProperty({interface}.prototype, '{field}', {{ get: () => {value} }});"


_A_GPU = _pretending("GPUAdapterInfo", "isFallbackAdapter", "false")
# Scripts that change what the adapter says of itself.
ADAPTERS = {
    "software": "",
    "subgroups-4": _A_GPU,
    "core": _A_GPU + _pretending("GPUAdapter", "features", "new Set()"),
    "overstated": _A_GPU + _pretending("GPUAdapterInfo", "subgroupMinSize", "32"),
}

# Notes what the runtime asks of WebGPU.
_SPY = """
window.seen = { devices: [], buffers: [], dispatches: 0, readFrom: [], mapping: 0, mostMapping: 0 };
const after = (type, name, note) => {
  const own = type.prototype[name];
  type.prototype[name] = function (...all) {
    const result = own.apply(this, all);
    note(result, ...all);
    return result;
  };
};
after(GPUAdapter, "requestDevice", (device) => device.then((each) => seen.devices.push(each)));
after(GPUDevice, "createBuffer", (buffer) => seen.buffers.push(buffer));
after(GPUComputePassEncoder, "dispatchWorkgroups", () => seen.dispatches++);
after(GPUQueue, "writeBuffer", (_, buffer, offset, data) => {
  if (buffer.label === "@length") seen.readFrom.push(new Int32Array(data.buffer)[0]);
});
after(GPUBuffer, "mapAsync", (mapped) => {
  seen.mostMapping = Math.max(seen.mostMapping, ++seen.mapping);
  mapped.finally(() => seen.mapping--).catch(() => {});
});
"""

_LOAD = """async (folder) => {
  window.model = await (await import(`./${folder}/torchwick.js`)).load(folder);
  return model.variant;
}"""

_GENERATE = """async ([prompt, options]) => {
  const pieces = [];
  seen.readFrom = [];
  for await (const piece of model.generate(prompt, options)) pieces.push(piece);
  return pieces;
}"""

_RUN = """async (inputs) => {
  const arrays = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array, bool: Uint8Array };
  const typed = model.inputs.map(({ dtype }, i) => arrays[dtype].from(inputs[i], dtype === "int64" ? BigInt : Number));
  return (await model.run(typed)).map((output, i) => ({ ...model.outputs[i], elements: Array.from(output, Number) }));
}"""


# A test need not wait as long as a visitor does. `impatience()` makes the long timers run out now.
IMPATIENT = """{
  const [waiting, { setTimeout: start, clearTimeout: stop }] = [new Map(), window];
  window.setTimeout = (act, delay) => {
    const timer = start(act, delay >= 10000 ? 1e9 : delay);
    if (delay >= 10000) waiting.set(timer, act);
    return timer;
  };
  window.clearTimeout = (timer) => [waiting.delete(timer), stop(timer)];
  window.impatience = () => [...waiting.values()].map((act) => act());
}"""


def export_quietly(model, folder, **options):
    """Tiny models have no tokenizer."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the export takes only token ids")
        torchwick.export(model, folder, **options)
    return folder


def make_old(folder):
    """Browsers take a file that has not changed for long from their HTTP cache, without asking the server."""
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))


def manifest_of(folder):
    return json.loads((folder / "model.json").read_text())


def byte_tokenizer(words=(), **settings):
    """A token for each byte, then "<end>", and then one for each of the words."""
    alphabet = {letter: number for number, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(alphabet, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", **settings)
    tokenizer.add_tokens(list(words))
    return tokenizer


def cpu_tokens(model, prompt, count):
    tokens = torch.tensor([prompt])
    reply = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=count, do_sample=False)
    return reply[0, len(prompt) :].tolist()


class Tab:
    def __init__(self, page):
        self.page = page

    def load(self, folder):
        """Returns the variant."""
        return self.page.evaluate(_LOAD, folder.name)

    def pieces(self, prompt, **options):
        return self.page.evaluate(_GENERATE, [prompt, options])

    def tokens(self, prompt, count, **options):
        return [piece["token"] for piece in self.pieces(prompt, maxNewTokens=count, **options)]

    def run(self, *inputs):
        """Returns the outputs by their names."""
        outputs = self.page.evaluate(_RUN, [each.flatten().tolist() for each in inputs])
        return {
            each["name"]: torch.tensor(each["elements"]).to(getattr(torch, each["dtype"])).view(each["shape"])
            for each in outputs
        }

    def seen(self, what):
        return self.page.evaluate(f"seen.{what}")


class Sites:
    """A served folder for exports, and a browser."""

    def __init__(self, root, server, context):
        self.root, self.server, self.context = root, server, context
        self._numbers = itertools.count()

    def export(self, model, **options):
        return export_quietly(model, self.new_folder(), **options)

    def new_folder(self):
        return self.root / f"site-{next(self._numbers)}"

    def copy_of(self, folder):
        return shutil.copytree(folder, self.new_folder())

    def answer_in_part(self, folder, path, then, states_length=True):
        """Until `server.answers` is cleared, half of that file comes. Then the server hangs up, or goes silent."""
        content = (folder / path).read_bytes()

        def answer(handler):
            if then != "silent from the start":
                handler.send_response(200)
                if states_length:
                    handler.send_header("Content-Length", len(content))
                handler.end_headers()
                handler.wfile.write(content[: len(content) // 2])
            if then != "hang up":
                handler.rfile.read(1)

        self.server.answers[f"/{folder.name}/{path}"] = answer

    def open(self, adapter="software", folder=None, script=""):
        """A tab with that folder's page, or with none."""
        page = self.context.new_page()
        page.set_default_timeout(300_000)
        page.add_init_script(ADAPTERS[adapter] + _SPY + script)
        page.goto(self.server.url + (f"{folder.name}/" if folder else ""))
        return Tab(page)

    def loaded(self, folder, adapter="software"):
        tab = self.open(adapter)
        assert tab.load(folder) == adapter
        return tab


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """Playwright keeps an event loop running in this thread, so it ends with the module."""
    root = tmp_path_factory.mktemp("sites")
    with Server(root) as server, browser_context(tmp_path_factory.mktemp("profile")) as context:
        yield Sites(root, server, context)
