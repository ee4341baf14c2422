"""A model from the cache of plans. Its weights come from the user's files, and C++ runs it."""

import argparse
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from _torchwick_startup import memory, plan_cache
from _torchwick_startup.chat.model import Facts, Turn
from _torchwick_startup.chat.progress import Progress
from _torchwick_startup.extension import core
from _torchwick_startup.paths import local_path, plans_folder

TOKENIZER = "tokenizer.json"
NAMED_DRAFTS = ("mtp", "lookup", "none")


def module_name(part: int) -> str:
    return f"module-{part}"


def _whole_name(source: str) -> str:
    path = local_path(source)
    return os.path.abspath(path) if path else source


def key_for(options: argparse.Namespace, drafts: str) -> str:
    given = {name: getattr(options, name) for name in ("dtype", "cache_dtype", "max_memory", "quantize")}
    drafts = drafts if drafts in NAMED_DRAFTS else _whole_name(drafts)
    return plan_cache.key_for(given | {"model": _whole_name(options.model), "drafts": drafts})


def entry_for(options: argparse.Namespace, drafts: str | None) -> plan_cache.Entry | None:
    """Without a choice of `drafts`, a model drafts with its head, if it has one."""
    if plans_folder() is None:
        return None
    if entry := plan_cache.read(key_for(options, drafts or "mtp")):
        return entry
    entry = None if drafts else plan_cache.read(key_for(options, "none"))
    return entry if entry and not entry.manifest["has_head"] else None


def _in_host(fitting: dict[str, Any]) -> list[str]:
    """The GPU's free memory may differ from what it was. No plan depends on where a weight lies."""
    sizes, limit = fitting["sizes"], memory.limit_for(0, fitting["max_memory"], fitting["reserve"])
    if gone := memory.leaving(sizes, fitting["kinds"], limit):
        memory.check_host(size := sum(sizes[name] for name in gone))
        memory.report({0: sum(sizes.values()) - size}, sizes, gone)
    return list(gone)


def _saved_model(entry: plan_cache.Entry) -> core.SavedModel:
    in_host = [name.split(" ", 1) for name in _in_host(entry.manifest["fitting"])]
    parts = [
        core.SavedPart(
            module=entry.files[module_name(number)],
            caches=[core.SavedCache(**each) for each in part["caches"]],
            in_host={name for owner, name in in_host if int(owner) == number},
            first_programs=part["first_programs"],
        )
        for number, part in enumerate(entry.manifest["parts"])
    ]
    return core.SavedModel(parts)


def _tokenizer(entry: plan_cache.Entry) -> Any:
    from _torchwick_startup.chat.tokenizer import PlainTokenizer

    return PlainTokenizer(entry.files[TOKENIZER], **entry.manifest["tokenizer"])


class CachedModel:
    """Raises UnsavedError if the hub has another version, and for a reply that needs a plan which it lacks."""

    def __init__(self, entry: plan_cache.Entry) -> None:
        manifest, model = entry.manifest, _saved_model(entry)
        self.facts = Facts(**manifest["facts"])

        def percent() -> int:
            loaded, total = model.progress()
            return 100 * loaded // max(total, 1)

        # The tokenizer holds the interpreter's lock, which the main thread would want whenever it waits for the GPU.
        with Progress(percent, total=100, bar_format="Loading weights: {n}% {bar:20}"), ThreadPoolExecutor() as pool:
            try:
                loading, is_current = (
                    pool.submit(model.load, manifest["contents"]),
                    pool.submit(plan_cache.is_current, entry),
                )
                self.tokenizer = _tokenizer(entry)
                if not is_current.result():
                    raise core.UnsavedError("the hub has another version")
                loading.result()
            finally:
                model.cancel()
        config = core.Config(
            **manifest["config"] | {"draft_method": core.DraftMethod(manifest["config"]["draft_method"])}
        )
        drafter = model.instance(1) if len(manifest["parts"]) > 1 else None
        options = core.GeneratorOptions(**manifest["options"])
        self._conversation = core.Conversation(config, model.instance(0), drafter, None, model.grow, options)

    def eyes(self) -> None:
        return None

    def reply(self, turn: Turn, see: Callable[[int], None]) -> None:
        self._conversation.reply(turn.request(self.facts), turn.prompt.lasting, see)

    def clear(self) -> None:
        self._conversation.clear()

    def keep(self) -> None:
        """It has nothing new."""


def open_model(options: argparse.Namespace, drafts: str | None) -> CachedModel | None:
    entry = entry_for(options, drafts)
    with contextlib.suppress(core.UnsavedError):
        return entry and CachedModel(entry)
    return None
