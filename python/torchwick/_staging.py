"""Makes a file or a folder appear whole or not at all. It is written in a hidden folder nearby, and then renamed.

A writer holds a lock in that folder, which the system drops however the process ends. So the next writer can tell what
a killed one has left from the work of one that is still running.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

_PREFIX = ".torchwick-writing-"


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()


def _discard(staging: Path, lock: filelock.BaseFileLock) -> None:
    """Also takes back the entries that were moved out of it, unless all of them were."""
    if any(staging.glob("content/*")):
        for marker in staging.glob("moving/*"):
            moved = staging.parent / marker.name
            with contextlib.suppress(OSError):
                if not (staging / "content" / marker.name).exists() and moved.lstat().st_uid == marker.lstat().st_uid:
                    _remove(moved)
    shutil.rmtree(staging, ignore_errors=True)
    lock.release()
    # Windows removes the lock's file only once that is closed.
    with contextlib.suppress(OSError):
        staging.rmdir()


def _try_to_lock(staging: Path) -> filelock.BaseFileLock | None:
    lock = filelock.FileLock(staging / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def _sweep(folder: Path) -> None:
    """Removes what killed writers have left there. Other users' leftovers are out of reach."""
    for staging in folder.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if not staging.is_symlink() and (lock := _try_to_lock(staging)):
                _discard(staging, lock)


@contextlib.contextmanager
def _staging_in(folder: Path) -> Iterator[Path]:
    _sweep(folder)
    lock = None
    # Another writer's sweep may take the new folder before it is locked.
    while lock is None:
        staging = Path(tempfile.mkdtemp(dir=folder, prefix=_PREFIX))
        with contextlib.suppress(FileNotFoundError):
            taken = _try_to_lock(staging)
            lock = taken if (staging / "lock").exists() else None
    try:
        yield staging
    finally:
        _discard(staging, lock)


def _copy_permissions(old: Path, new: Path) -> None:
    """The mode, any access control list, and the owner and group as far as this user may give them."""
    status = old.stat()
    for owner in (-1, status.st_uid) if os.name == "posix" else ():
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
    shutil.copystat(old, new)
    os.utime(new)


@contextlib.contextmanager
def writing_file(target: Path) -> Iterator[Path]:
    """Gives the path of a file that then takes the target's place, and keeps its permissions."""
    with _staging_in(target.parent) as staging:
        written = staging / "file"
        yield written
        # Otherwise a power cut could lose both the old file and the new one.
        with written.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            _copy_permissions(target, written)
        written.replace(target)


def vacant(folder: str | os.PathLike[str]) -> Path:
    """The folder's full path, if it does not exist or holds only the hidden folders of writers."""
    target = Path(folder).expanduser().resolve()
    _sweep(target)
    if target.exists() and not (target.is_dir() and all(each.name.startswith(_PREFIX) for each in target.iterdir())):
        raise FileExistsError(f"cannot write to {folder}: it exists, and is not an empty folder")
    return target


@contextlib.contextmanager
def writing_folder(folder: str | os.PathLike[str], last: str) -> Iterator[Path]:
    """Gives an empty folder, whose entries then appear in a new or empty one. The entry named `last` does so last."""
    target = vacant(folder)
    target.parent.mkdir(parents=True, exist_ok=True)
    _sweep(target.parent)
    # A folder that exists stays itself, since it may be a mount point or someone's working directory.
    existed = target.exists()
    with _staging_in(target if existed else target.parent) as staging:
        (content := staging / "content").mkdir()
        yield content
        vacant(folder)
        if not existed:
            content.rename(target)
            return
        (staging / "moving").mkdir()
        for entry in sorted(content.iterdir(), key=lambda entry: entry.name == last):
            marker = staging / "moving" / entry.name
            marker.touch()
            entry.rename(target / entry.name)
