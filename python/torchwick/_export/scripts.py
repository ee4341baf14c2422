"""Copies the browser's runtime and the chat page into an export."""

import hashlib
import json
import re
from pathlib import Path

from torchwick._web import CHAT_PAGE, web_folder

_RUNTIME = ("torchwick.js", "torchwick.d.ts", "runtime/**/*.js")
# In an import, or in a tag of the page. Comments have the same paths, where a query does no harm.
_REFERENCE = re.compile(r"""(["']\.\.?/[\w/.]+\.(?:js|css))(["'])""")


def write_scripts(site: Path, with_chat_page: bool) -> None:
    """The files keep their names. Their references get a query, so that no HTTP cache answers with an older file."""
    web = web_folder()
    patterns = _RUNTIME + (CHAT_PAGE if with_chat_page else ())
    texts = {file.relative_to(web): file.read_text("utf-8") for each in patterns for file in sorted(web.glob(each))}
    # package.json has the versions of the libraries, which are asked for with the same query.
    digest = hashlib.sha256("".join([*texts.values(), (web / "package.json").read_text()]).encode())
    query = f"?v={digest.hexdigest()[:12]}"
    for path, text in texts.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        (site / path).write_text(_REFERENCE.sub(rf"\1{query}\2", text), "utf-8")
    (site / "runtime" / "version.json").write_text(json.dumps(query))
