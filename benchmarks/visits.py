"""Times a first and a second visit to an exported site, and watches Chromium's memory meanwhile."""

import argparse
import contextlib
import json
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from chromium import Server, plain_browser
from setups import Figures

_MOST_SECONDS = 600
_REPORT = "/report?"

# The page tells its result through a request, whose path the server notes.
_PAGE = """<script type="module">
const result = await (%s)().catch((error) => ({ error: String(error) }));
fetch("%s" + encodeURIComponent(JSON.stringify(result)));
</script>"""

_OPEN_A_DEVICE = """async () => {
  const adapter = (await navigator.gpu.requestAdapter()) ?? (await navigator.gpu.requestAdapter());
  window.device = await adapter.requestDevice();
  return { adapter: `${adapter.info.vendor}, subgroups of ${adapter.info.subgroupMinSize}` };
}"""

# The clock starts with the navigation.
_ASK = """async () => {
  const model = await (await import("./site/torchwick.js")).load("site");
  for await (const _ of model.generate([{ role: "user", content: "Why is the sky blue?" }], { maxNewTokens: 1 }));
  return { variant: model.variant, firstToken: performance.now() / 1000 };
}"""


def _resident_mebibytes(browser: psutil.Process) -> dict[str, float]:
    """Without mapped files. Memory that two processes share counts twice."""
    totals = {"the page's process": 0.0, "all processes": 0.0}
    for process in [browser, *browser.children(recursive=True)]:
        with contextlib.suppress(OSError, psutil.Error):
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            size = sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))) / 2**10
            totals["all processes"] += size
            totals["the page's process"] += size * ("--type=renderer" in " ".join(process.cmdline()))
    return totals


def _visit(script: str, server: Server, profile: Path, options: argparse.Namespace) -> tuple[Any, dict[str, float]]:
    """In a new browser. Returns the script's result, and the peaks of memory."""
    name = f"visit-{time.time_ns()}.html"
    (server.folder / name).write_text(_PAGE % (script, _REPORT))
    server.requests.clear()
    samples, deadline = [], time.monotonic() + _MOST_SECONDS
    with plain_browser(server.url + name, profile, options.gpu, options.chromium) as browser:
        while not (reports := [path for path in server.requests if path.startswith(_REPORT)]):
            if browser.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("Chromium ended or hung before the page had finished")
            samples.append(_resident_mebibytes(psutil.Process(browser.pid)))
            time.sleep(0.05)
        samples.append(_resident_mebibytes(psutil.Process(browser.pid)))
    result = json.loads(urllib.parse.unquote(reports[0].removeprefix(_REPORT)))
    if "error" in result:
        raise RuntimeError(f"the page failed: {result['error']}")
    return result, {kind: max(sample[kind] for sample in samples) for kind in samples[0]}


def measure(server: Server, profile: Path, options: argparse.Namespace) -> Iterator[Figures]:
    """Memory is counted beyond that of a page that only opens the GPU. This machine's file cache is warm."""
    opened, baseline = _visit(_OPEN_A_DEVICE, server, profile, options)
    print("adapter:", opened["adapter"])
    for visit in ("first visit", "second visit"):
        result, peaks = _visit(_ASK, server, profile, options)
        print("variant:", result["variant"])
        if options.gpu and result["variant"] == "software":
            raise RuntimeError("Chromium found no GPU")
        yield {f"{visit}: first token, s": result["firstToken"]}
        yield {f"{visit}: data files downloaded": sum("/data/" in path for path in server.requests)}
        yield {f"{visit}: memory added to {kind}, MiB": peaks[kind] - baseline[kind] for kind in peaks}
