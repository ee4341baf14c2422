"""Times wllama, which is llama.cpp's WebGPU back end in a page."""

import argparse
import re
import statistics
from pathlib import Path

from chromium import Server, browser_context
from playwright.sync_api import Error
from setups import PROMPT, Figures

# llama.cpp's shaders need f16, which Chromium otherwise withholds on NVIDIA's Vulkan driver.
_F16_FLAG = "--enable-dawn-features=vulkan_enable_f16_on_nvidia"
_MOST_MILLISECONDS = 150_000

_LOAD = """async (file) => {
  const adapter = (await navigator.gpu.requestAdapter()) ?? (await navigator.gpu.requestAdapter());
  const { Wllama } = await import("./wllama/esm/index.js");
  const lines = [`shader-f16 is ${adapter.features.has("shader-f16") ? "offered" : "not offered"} by WebGPU`];
  const note = (...parts) => lines.push(parts.join(" "));
  const logger = { debug: note, log: note, warn: note, error: note };
  window.wllama = new Wllama({ default: new URL("wllama/esm/wasm/wllama.wasm", location).href }, { logger });
  // It would otherwise fetch a build for older browsers from a CDN.
  wllama.setCompat(null);
  const loading = wllama.loadModel([await (await fetch(file)).blob()], { n_ctx: 4096, n_gpu_layers: 999 });
  await within(loading).catch((error) => note("WebGPU or not, loading failed:", error));
  return lines;
}"""

_DECODE = """async ([prompt, count]) => {
  const options = { prompt, max_tokens: count + 1, temperature: 0, ignore_eos: true };
  return (await within(wllama.createCompletion(options))).timings;
}"""

_WITHIN = f"""window.within = (work) =>
  Promise.race([work, new Promise((_, reject) => setTimeout(reject, {_MOST_MILLISECONDS}, "it did not finish"))]);"""


def measure(server: Server, gguf: Path, options: argparse.Namespace) -> Figures:
    """If it does not run on the GPU, this prints why, and gives no figure."""
    (server.folder / "wllama").symlink_to((options.node_modules / "@wllama/wllama").resolve())
    with browser_context(server.folder / "wllama-profile", options.gpu, options.chromium, [_F16_FLAG]) as context:
        page = context.new_page()
        page.add_init_script(_WITHIN)
        page.goto(server.url)
        log = page.evaluate(_LOAD, gguf.name)
        print(
            *(f"wllama: {line.strip()}" for line in log if re.search("(?i)webgpu|offloaded|model buffer|error", line)),
            sep="\n",
        )
        if not any(re.search(r"offloaded ([1-9]\d*)/\1 layers", line) for line in log):
            print("wllama: it did not put its layers on the GPU")
            return {}
        try:
            runs = [page.evaluate(_DECODE, ["1" * PROMPT, options.new_tokens]) for _ in range(options.repeats + 1)]
        except Error as error:
            print(f"wllama: {error.message}")
            return {}
    return {"wllama decode, tok/s": statistics.median(run["predicted_per_second"] for run in runs[1:])}
