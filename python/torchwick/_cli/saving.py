"""Makes a chat's entry in the cache of plans. `_torchwick_startup/chat/cached.py` reads it."""

from typing import Any

import transformers
from _torchwick_startup import plan_cache
from _torchwick_startup.chat import cached
from _torchwick_startup.chat.model import Facts
from _torchwick_startup.chat.tokenizer import PlainTokenizer

from torchwick._decoding.plans import fields_of, named_tensors
from torchwick._decoding.state import State
from torchwick._extension import core
from torchwick._hf.conversation import Conversation
from torchwick._weights import empty, fitting, probes, tables
from torchwick._weights.checkpoint import Checkpoint

# A subclass that overrides one of these does more than its tokenizer.json says.
_TOKENIZER_METHODS = ("encode", "_encode_plus", "decode", "_decode", "apply_chat_template")


def origin_of(checkpoints: list[Checkpoint]) -> plan_cache.Origin:
    origins = [each.origin() for each in checkpoints]
    commits = {name: commit for each in origins for name, commit in each.commits.items()}
    return plan_cache.Origin([path for each in origins for path in each.paths], commits)


def _plain_tokenizer(tokenizer: Any) -> tuple[bytes, dict[str, Any]]:
    """Raises ValueError unless it gives what transformers' does."""
    usual = transformers.PreTrainedTokenizerFast
    is_usual = all(getattr(type(tokenizer), name, None) is getattr(usual, name) for name in _TOKENIZER_METHODS)
    if not is_usual or tokenizer.split_special_tokens:
        raise ValueError(f"its {type(tokenizer).__name__} needs transformers")
    template = tokenizer.get_chat_template() if tokenizer.chat_template else None
    definition = tokenizer.backend_tokenizer.to_str().encode()
    settings = {"chat_template": template, "special_tokens": tokenizer.special_tokens_map}
    plain = PlainTokenizer(definition, **settings)
    prompts = [probes.prompts_for(each, tokenizer, plain)[1] for each in probes.CONVERSATIONS] if template else []
    if any(one != other for one, other in prompts) or any(
        tokenizer.encode(each) != plain.encode(each) for each in probes.TEXTS
    ):
        raise ValueError("its tokenizer or its chat template needs transformers")
    return definition, settings


def _address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def _sources(conversation: Conversation, checkpoints: list[Checkpoint]) -> dict[int, core.Source]:
    """By the address of each weight, since a head borrows some of its model's."""
    (target, *drafters), found = conversation.models, dict[int, core.Source]()
    located = [checkpoints[0].locate(target)]
    located += [
        checkpoints[1].locate(each) if checkpoints[1:] else checkpoints[0].locate(target, each) for each in drafters
    ]
    for model, sources in zip(conversation.models, located, strict=True):
        tensors = model.state_dict(keep_vars=True) | named_tensors(model)
        found |= {_address(tensors[name]): source for name, source in sources.items()}
    return found


def _own_sources(model: Any, module: Any, sources: dict[int, core.Source]) -> dict[str, core.Source]:
    """What no checkpoint holds, such as RoPE's frequencies, is a constant."""
    stored = {name: _address(tensor) for name, tensor in empty.tensors_in(model).items()}
    used = [name for name in module.weights() if name in stored]
    if missing := [name for name in used if stored[name] not in sources]:
        raise ValueError(f"{missing[0]} is computed from its file, and the cache of plans holds no weights")
    return {name: sources[stored[name]] for name in used}


def _caches(state: State) -> list[dict[str, Any]]:
    return [
        {
            "name": f"@{name}",
            "pages": tensor.shape[0] * tensor.shape[1],
            "unit_bytes": cache.shape.bytes_for(core.UNIT_SLOTS * tensor.shape[3]),
            "most_slots": cache.layout.ring or core.NO_LIMIT,
        }
        for name, (cache, tensor) in state.contiguous_caches().items()
    ]


def _fitting(conversation: Conversation, max_memory: str | None) -> dict[str, Any]:
    """A weight's name here starts with the number of its part."""
    sizes, kinds, seen = {}, dict[str, str](), set()
    for number, (model, part) in enumerate(zip(conversation.models, conversation.plans.parts, strict=True)):
        used, own_sizes, own_kinds = set(part.module.weights()), fitting.sizes_of(model, {}), fitting.kinds_of(model)
        for name, tensor in empty.tensors_in(model).items():
            if name in used and _address(tensor) not in seen:
                seen.add(_address(tensor))
                sizes[f"{number} {name}"] = own_sizes[name]
                kinds |= {f"{number} {name}": own_kinds[name]} if name in own_kinds else {}
    reserve = fitting.reserve_for(conversation.models[0])
    return {"sizes": sizes, "kinds": kinds, "reserve": reserve, "max_memory": fitting.bytes_in(max_memory)}


def entry_for(
    conversation: Conversation, checkpoints: list[Checkpoint], tokenizer: Any, facts: Facts, max_memory: str | None
) -> plan_cache.Entry:
    """Raises ValueError or RuntimeError for a model that cannot do without torch."""
    if any(map(tables.has_host_table, conversation.models)):
        raise ValueError("its table of n-grams is read through torch")
    plans, sources = conversation.plans, _sources(conversation, checkpoints)
    pairs = list(zip(conversation.models, (part.module for part in plans.parts), strict=True))
    # What may be refused is tried before the other plans are traced.
    _own_sources(*pairs[0], sources)
    definition, settings = _plain_tokenizer(tokenizer)
    conversation.trace_usual_plans()
    ends = plans.variables.end_tokens
    manifest = {
        "has_head": checkpoints[0].has_head(conversation.models[0]),
        "facts": facts._asdict(),
        "tokenizer": settings,
        "config": fields_of(plans.config),
        "options": conversation.options,
        "contents": {} if ends is None else {"@end_tokens": ends.tolist()},
        "fitting": _fitting(conversation, max_memory),
        "parts": [
            {"caches": _caches(part.state), "first_programs": list(instance.runs())}
            for part, instance in zip(plans.parts, plans.instances, strict=True)
        ],
    }
    modules = [module.save(_own_sources(model, module, sources)) for model, module in pairs]
    files = {cached.module_name(number): module for number, module in enumerate(modules)}
    return plan_cache.Entry(manifest, files | {cached.TOKENIZER: definition})
