"""The hashed files in an export's `data` folder."""

import hashlib
import json
from pathlib import Path
from typing import Any


class DataFiles:
    """A file's name has part of its hash, so no cache on the way can serve one from an earlier export."""

    def __init__(self, site: Path) -> None:
        self._site = site
        (site / "data").mkdir(exist_ok=True)

    def write(self, stem: str, suffix: str, content: bytes | bytearray) -> dict[str, Any]:
        """Returns the file's entry for the manifest."""
        digest = hashlib.sha256(content).hexdigest()
        path = f"data/{stem}-{digest[:8]}{suffix}"
        (self._site / path).write_bytes(content)
        return {"path": path, "bytes": len(content), "sha256": digest}

    def write_json(self, stem: str, value: Any) -> dict[str, Any]:
        return self.write(stem, ".json", json.dumps(value, separators=(",", ":"), allow_nan=False).encode())
