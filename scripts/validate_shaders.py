"""Has Chromium, whose WGSL compiler is the strictest, validate every shader in a folder.

TORCHWICK_SHADER_FOLDER fills such a folder. Shaders with subgroup matrices are left out: only Dawn's experimental
features have those, and Dawn validates them whenever it runs them.
"""

import argparse
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

# The second flag keeps the first from relaxing the rules.
_FLAGS = ["--enable-unsafe-webgpu", "--disable-dawn-features=allow_unsafe_apis", "--disable-quic"]

_OPEN_DEVICES = """async () => {
  // The first request can come before the GPU process is ready.
  const adapter = async () => (await navigator.gpu.requestAdapter()) ?? (await navigator.gpu.requestAdapter());
  window.core = await (await adapter()).requestDevice();
  window.withSubgroups = await (await adapter()).requestDevice({ requiredFeatures: ["subgroups"] });
}"""

_COMPLAINTS = """async (source) => {
  const usesSubgroups = /\\bsubgroup[A-Z]/.test(source);
  const [device, code] = usesSubgroups ? [withSubgroups, "enable subgroups; " + source] : [core, source];
  device.pushErrorScope("validation");
  const { messages } = await device.createShaderModule({ code }).getCompilationInfo();
  await device.popErrorScope();
  return messages.filter(({ type }) => type === "error").map(({ lineNum, message }) => `${lineNum}: ${message}`);
}"""

# A barrier that only some threads reach.
_INVALID = """@compute @workgroup_size(64) fn main(@builtin(local_invocation_index) thread: u32) {
  if thread == 0u { workgroupBarrier(); }
}"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    sources = {file: file.read_text() for file in sorted(parser.parse_args().folder.glob("*.wgsl"))}
    sources = {file: source for file, source in sources.items() if "subgroup_matrix" not in source}
    if not sources:
        sys.exit("There are no shaders in that folder.")
    if (chromium := shutil.which("chromium")) is None:
        sys.exit("This needs chromium on the PATH.")

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=_FLAGS) as browser:
        page = browser.new_page()
        # WebGPU needs a secure origin, which any file is.
        page.goto(Path(__file__).resolve().parent.as_uri())
        page.evaluate(_OPEN_DEVICES)
        if not page.evaluate(_COMPLAINTS, _INVALID):
            sys.exit("This Chromium does not analyse uniformity.")
        complaints = [
            f"{file}:{each}" for file, source in sources.items() for each in page.evaluate(_COMPLAINTS, source)
        ]
    print(*complaints, f"{len(sources)} shaders, {len(complaints)} errors", sep="\n")
    sys.exit(bool(complaints))


if __name__ == "__main__":
    main()
