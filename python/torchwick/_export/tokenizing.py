"""Gives the page a model's tokenizer, and Hugging Face's JavaScript libraries that run it."""

import json
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path
from typing import Any

from torchwick._export.comparing import differences
from torchwick._export.folder import DataFiles
from torchwick._web import web_folder
from torchwick._weights.checkpoint import Checkpoint

# Each is one ES module that imports nothing. web/package.json has their versions.
_MODULES = {"@huggingface/tokenizers": "dist/tokenizers.mjs", "@huggingface/jinja": "dist/index.js"}
_NPM_SECONDS = 120


def _warn(reason: str) -> None:
    warnings.warn(f"the export takes only token ids, and its chat page will not work: {reason}", stacklevel=2)


def tokenizer_of(source: str) -> Any:
    """None if it has none."""
    try:
        tokenizer = Checkpoint(source, for_model=False).tokenizer() if source else None
    except OSError:
        tokenizer = None
    # transformers makes an empty one for a folder that has none.
    if tokenizer is None or not tokenizer.encode("a", add_special_tokens=False):
        _warn("the model's tokenizer was not found; pass one as `tokenizer`")
        return None
    return tokenizer


def copy_libraries(node_modules: Path, site: Path) -> None:
    """Many hosts leave node_modules out of a site, or serve .mjs files as something else than JavaScript."""
    (site / "lib").mkdir()
    for package, module in _MODULES.items():
        name = Path(package).name
        shutil.copyfile(node_modules / package / module, site / "lib" / f"{name}.js")
        shutil.copyfile(node_modules / package / "LICENSE", site / "lib" / f"{name}.LICENSE.txt")


def _install_libraries(site: Path) -> str | None:
    """Returns why that failed, if it did."""
    if (npm := shutil.which("npm")) is None:
        return "the command `npm` is missing; install Node.js, which has it, and export again"
    versions = json.loads((web_folder() / "package.json").read_text())["dependencies"]
    command = [npm, "install", "--ignore-scripts", "--no-audit", "--no-fund", "--no-package-lock", "--prefer-offline"]
    # In the site, so that it goes with whatever else a killed export leaves.
    with tempfile.TemporaryDirectory(dir=site) as project:
        Path(project, "package.json").write_text(json.dumps({"dependencies": versions}))
        try:
            ran = subprocess.run(command, cwd=project, capture_output=True, errors="replace", timeout=_NPM_SECONDS)
        except subprocess.TimeoutExpired:
            return f"`npm install` did not finish in {_NPM_SECONDS} seconds"
        if ran.returncode != 0:
            return f"`npm install` failed: {' '.join(ran.stderr.splitlines()[:3])}"
        copy_libraries(Path(project, "node_modules"), site)
    return None


def _default_template(tokenizer: Any) -> str | None:
    """transformers takes any other only when it is given tools, or that one's name."""
    templates = tokenizer.chat_template
    named: dict[str, Any] = dict(templates) if isinstance(templates, dict) else {"default": templates}
    default: str | None = named.pop("default", None)
    if named:
        message = (
            f"the chat templates {', '.join(named)} are left out: a page takes no tools, and uses only the default"
        )
        warnings.warn(message, stacklevel=2)
    return default or None


def entry_for(tokenizer: Any, site: Path) -> dict[str, Any]:
    return {
        "file": DataFiles(site).write("tokenizer", ".json", tokenizer.backend_tokenizer.to_str().encode()),
        "specialTokens": tokenizer.special_tokens_map,
        "chatTemplate": _default_template(tokenizer),
    }


def _as_far_as_right(entry: dict[str, Any], tokenizer: Any, site: Path) -> dict[str, Any] | None:
    """Leaves out what would give the model other tokens than Python does."""
    try:
        found = differences(site, entry, tokenizer)
    except (OSError, subprocess.SubprocessError) as error:
        warnings.warn(
            f"the page's tokenizer was not compared with Python's, which needs Node.js 18: {error}", stacklevel=2
        )
        return entry
    if found.of_tokenizer:
        _warn(f"JavaScript's tokenizer differs from Python's: {found.of_tokenizer[0]}")
        (site / entry["file"]["path"]).unlink()
        shutil.rmtree(site / "lib")
        return None
    if found.of_template:
        reason = f"the page cannot fill the chat template as Python does: {found.of_template[0]}"
        warnings.warn(
            f"the export takes only text and token ids, and its chat page will not work: {reason}", stacklevel=2
        )
        return entry | {"chatTemplate": None}
    return entry


def write_tokenizer(tokenizer: Any, site: Path) -> dict[str, Any] | None:
    """Returns its entry for the manifest, or None if the page cannot run it."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            f"a page needs a tokenizer that has a tokenizer.json, and a {type(tokenizer).__name__} has none"
        )
    if reason := _install_libraries(site):
        _warn(reason)
        return None
    return _as_far_as_right(entry_for(tokenizer, site), tokenizer, site)
