"""The folder that an export fills, and the hashed files in it."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def web_folder() -> Path:
    """A wheel has it inside the package, and the source tree at its top."""
    package = Path(__file__).resolve().parents[1]
    return package / "web" if (package / "web").is_dir() else package.parents[1] / "web"


def vacant(folder: str | os.PathLike[str], own: Path | None = None) -> Path:
    """The folder's full path, if it does not exist or holds nothing but `own`."""
    target = Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(each != own for each in target.iterdir())):
        raise FileExistsError(f"cannot export to {folder}: it exists, and is not an empty folder")
    return target


@contextlib.contextmanager
def writing_whole(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Gives an empty folder, whose files appear in `folder` once all are written."""
    target = vacant(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists stays itself, since it may be a mount point or someone's working directory.
    existed = target.exists()
    with tempfile.TemporaryDirectory(dir=target if existed else target.parent, prefix=".exporting-") as temporary:
        draft = Path(temporary, "site")
        draft.mkdir()
        yield draft
        vacant(folder, own=Path(temporary))
        if existed:
            for entry in sorted(draft.iterdir(), key=lambda entry: entry.name == "model.json"):
                entry.rename(target / entry.name)
        else:
            draft.rename(target)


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
