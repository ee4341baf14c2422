"""Files and folders that appear whole, beside other writers and after killed ones."""

import contextlib
import os
import signal
import stat
import subprocess
import sys

import pytest
from torchwick import _staging
from torchwick._staging import writing_file, writing_folder

# It runs the module without the package, which would import torch.
_WRITER = """
import pathlib, runpy, sys
module, way, target = runpy.run_path(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])

def wait(*_):
    print("waiting", flush=True)
    sys.stdin.readline()

if way == "file":
    with module["writing_file"](target) as file:
        file.write_text("theirs")
        wait()
else:
    with module["writing_folder"](target, last="last") as folder:
        (folder / "data").mkdir()
        (folder / "data" / "theirs").touch()
        (folder / "last").touch()
        if way == "folder":
            wait()
        else:
            sys.addaudithook(lambda event, given: event == "os.rename" and given[0].endswith("last") and wait())
"""


@contextlib.contextmanager
def other_writer(way, target):
    """A process that is in the middle of its work, and goes on when its input is closed."""
    command = [sys.executable, "-c", _WRITER, _staging.__file__, way, str(target)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "waiting\n"
        yield process


def everything_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_what_a_killed_writer_leaves_of_a_file_goes_with_the_next_write(tmp_path, ending):
    (old := tmp_path / "a").write_text("old")
    with other_writer("file", old) as process:
        process.send_signal(ending)
        process.wait()
    assert old.read_text() == "old" and len(os.listdir(tmp_path)) == 2
    with writing_file(tmp_path / "b") as file:
        file.write_text("new")
    assert everything_in(tmp_path) == ["a", "b"]


@pytest.mark.parametrize(("way", "existed"), [("folder", True), ("folder", False), ("moving", True)])
def test_a_killed_writer_of_a_folder_does_not_block_the_next(tmp_path, way, existed):
    target = tmp_path / "site"
    if existed:
        target.mkdir()
    with other_writer(way, target) as process:
        process.kill()
        process.wait()
    assert (target / "data").exists() == (way == "moving")
    target.mkdir(exist_ok=True)
    with writing_folder(target, last="ours") as folder:
        (folder / "ours").touch()
    assert everything_in(tmp_path) == ["site", "site/ours"]


def test_live_writers_leave_each_other_alone(tmp_path):
    with other_writer("file", tmp_path / "a") as process, writing_folder(tmp_path / "site", last="") as folder:
        (folder / "page").touch()
        with writing_file(tmp_path / "a") as file:
            file.write_text("ours")
        assert (tmp_path / "a").read_text() == "ours"
    assert process.returncode == 0 and (tmp_path / "a").read_text() == "theirs"
    assert everything_in(tmp_path) == ["a", "site", "site/page"]


def test_of_two_writers_of_one_folder_the_later_is_refused(tmp_path):
    refused = pytest.raises(FileExistsError, match="not an empty folder")
    with other_writer("folder", tmp_path) as process, refused, writing_folder(tmp_path, last="ours") as folder:
        (folder / "ours").touch()
        process.communicate()
    assert everything_in(tmp_path) == ["data", "data/theirs", "last"]


@pytest.mark.parametrize("mode", [0o600, 0o444, 0o664])
def test_a_replaced_file_keeps_its_permissions_and_gets_a_new_time(tmp_path, mode):
    (target := tmp_path / "a").write_text("old")
    target.chmod(mode)
    os.utime(target, (1, 1))
    with writing_file(target) as file:
        file.write_text("new")
        assert stat.S_IMODE(file.parent.stat().st_mode) == 0o700
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new", mode)
    assert target.stat().st_mtime > 1
