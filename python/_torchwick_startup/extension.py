"""Loads the C++ core. Nothing here opens an adapter."""

import atexit

from _torchwick_startup import _core as core
from _torchwick_startup.libraries import find_libraries
from _torchwick_startup.paths import plans_folder

core.set_library_files(*find_libraries(), (_folder := plans_folder()) and _folder.absolute() / "shaders")
atexit.register(core.finish_work)

__all__ = ["core"]
