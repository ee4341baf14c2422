"""Sets up the memory and the plans of a session over a contiguous cache."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from torchwick import _device
from torchwick._decoding.cross_cache import CrossCache
from torchwick._decoding.kv_cache import KVShape
from torchwick._decoding.model import Model
from torchwick._decoding.plans import Guard, Part, Plans
from torchwick._decoding.state import Name, Shape, State, costs_its_reach, is_recurrent
from torchwick._decoding.variables import Variables
from torchwick._extension import core, native

# Settings of every session's Config that differ from its defaults. Tests make its sizes small.
SETTINGS: dict[str, Any] = {}
# In all rows of a round. It bounds the memory of their logits.
_MOST_ROUND_TOKENS = 256
# Such passes fill a large GPU better, and read each expert for more tokens. They need more room to work in.
_WIDE_CHUNK = 2048
_WIDE_WORKING_BYTES = 2**31


class CausalModel(Model, Protocol):
    """Its `forward` gives logits."""

    device: torch.device
    shapes: Mapping[Name, Shape]
    cross_caches: Mapping[int, CrossCache]
    # Of each layer that has state. The steps themselves are on `device`.
    layer_devices: Mapping[int, torch.device]
    vocabulary: int
    # The most positions that it is made for.
    context: int | None
    # From this position on, its RoPE has other frequencies.
    rope_changes_at: int | None
    # A sequence that grows past this many slots is prefilled again.
    restarts_after: int | None
    # Whether its results depend on the other rows, or on their having one length.
    needs_lockstep: bool
    # Whether its plans outlast a call.
    keeps_plans: bool

    def module_for(self, layout: Hashable) -> tuple[native.Module, Guard]:
        """The module for sessions whose buffers have this layout, and what is to surround its tracing."""


@dataclass
class Drafts:
    most: int
    # Without one, drafts are looked up in the text.
    model: CausalModel | None = None
    # For a head: the size of the target's hidden states.
    features: int = 0
    # If not, every round has the most drafts.
    adapts: bool = True
    # What rounds have cost in earlier calls, by their counts of drafts. A call adds to it.
    costs: dict[int, float] = field(default_factory=dict)
    # The drafter sees no slot before this.
    start: int = 0
    # Its state from an earlier call, if any, and the slots that this holds. A call sets both.
    state: State | None = None
    computed: int = 0

    @property
    def method(self) -> core.DraftMethod:
        methods = core.DraftMethod
        return methods.LOOKUP if self.model is None else methods.HEAD if self.features else methods.ASSISTANT


@functools.cache
def _room_on(device: torch.device) -> int:
    """For this process, if that is a card of its own. Asking the driver in every call would be slow."""
    is_card = _device.get_device_properties(device).kind == "discrete"
    free = core.free_memory(device.index) if is_card else None
    return 0 if free is None else free + _device.memory_allocated(device)


def _suits_wide_chunks(model: CausalModel, slots: int) -> bool:
    """A window's ring would grow with them."""
    caches = [each for each in model.shapes.values() if isinstance(each, KVShape)]
    if any(each.window or each.costs_its_reach for each in caches):
        return False
    needed = _WIDE_WORKING_BYTES + slots * sum(each.heads * sum(each.depths) * each.dtype.itemsize for each in caches)
    devices = {model.device, *model.layer_devices.values()}
    return all(_room_on(each) - _device.memory_allocated(each) >= needed for each in devices)


def config_for(model: CausalModel, rows: int, drafts: Drafts | None, length: int = 0) -> core.Config:
    """Without the `length` of the prompts, it serves any."""
    config = core.Config(
        sequences=rows,
        vocabulary=model.vocabulary,
        context=model.context or 0,
        is_recurrent=is_recurrent(model.shapes),
        costs_its_reach=costs_its_reach(model.shapes, drafts.model.shapes if drafts and drafts.model else {}),
        **SETTINGS,
    )
    models = [model, drafts.model] if drafts and drafts.model else [model]
    if length and "chunk_tokens" not in SETTINGS and all(_suits_wide_chunks(each, rows * length) for each in models):
        config.chunk_tokens = _WIDE_CHUNK
    if drafts:
        config.most_drafts = min(drafts.most, core.MOST_DRAFTS, max(_MOST_ROUND_TOKENS // rows - 1, 1))
        config.draft_method, config.adapts_drafts = drafts.method, drafts.adapts
    if drafts and drafts.model:
        config.drafter_is_recurrent = is_recurrent(drafts.model.shapes)
        if drafts.model.context and not drafts.features:
            config.drafter_context = drafts.start + drafts.model.context
    config.batch_tokens = rows * max(config.widest_chunk, config.most_drafts + 1)
    return config


def _state_for(model: CausalModel, config: core.Config, copies: int, may_forget: bool, snapshots: int = 0) -> State:
    """A ring has room for a chunk with its padding, and for the rounds that may run past the end."""
    spare_slots = max(config.widest_chunk, 3 * (config.most_drafts + 1)) if may_forget else None
    rows = config.sequences
    state = State.contiguous(model.shapes, model.layer_devices, rows, copies * rows, spare_slots, snapshots)
    state.cross = model.cross_caches
    return state


def _drafter_state(model: CausalModel, config: core.Config, drafts: Drafts) -> State:
    state = _state_for(model, config, 2, may_forget=True)
    if drafts.features and drafts.start:
        state.capacity = core.round_up_coarsely(drafts.start, config.few_keys)
        for cache in state.caches.values():
            cache.start_with_zeros(state.capacity)
    return state


def states_for(model: CausalModel, config: core.Config, drafts: Drafts | None, may_forget: bool) -> list[State]:
    """The target's, and then any drafter's. The config learns what they can bind."""
    states = [_state_for(model, config, 1, may_forget, config.snapshots)]
    if drafts and drafts.model:
        drafts.state = drafts.state or _drafter_state(drafts.model, config, drafts)
        states.append(drafts.state)
    config.most_bound_slots = min(each.most_bound_slots for each in states)
    return states


def variables_for(
    config: core.Config, device: torch.device, drafts: Drafts | None, sampling: core.Sampling, end_tokens: Sequence[int]
) -> Variables:
    """They serve settings like `sampling`. From any of the `end_tokens` on, a step leaves recurrent state alone."""
    logit_rows = config.sequences * (config.most_drafts + 1)
    variables = Variables.of(config, device, logit_rows, sampling.keeps_logits, sampling.has_penalties)
    if end_tokens:
        # No token is -2.
        padded = [*end_tokens, *[-2] * (-len(end_tokens) % 8)]
        variables.end_tokens = torch.tensor(padded, dtype=torch.int32, device=device)
    if drafts and (width := drafts.features):
        variables.features = torch.zeros(config.batch_tokens + 1, width, dtype=torch.float32, device=device)
        variables.draft_features = torch.empty(config.sequences, width, dtype=torch.float32, device=device)
    return variables


def plans_for(
    model: CausalModel,
    config: core.Config,
    state: State,
    drafts: Drafts | None,
    variables: Variables,
    axes: tuple[int, ...],
) -> Plans:
    """`axes` are the leading sizes of the model's position ids."""
    sizes = config.sequences, config.vocabulary, config.batch_tokens, config.most_drafts, config.draft_method
    optional = (
        variables.features,
        variables.end_tokens,
        variables.timestamps,
        *(each.keys for each in state.cross.values()),
    )
    shapes = (None if each is None else each.shape for each in optional)
    rings = tuple(each.layout.ring for each in state.caches.values())
    embedded = ((name, each.shape, each.dtype) for name, each in variables.embedded.items())
    layout = (*sizes, *shapes, *embedded, config.is_lockstep, config.snapshots, rings, axes)
    target, drafter = Part(model, state, *model.module_for(layout), axes), None
    if drafts and drafts.model and drafts.state:
        drafter = Part(drafts.model, drafts.state, *drafts.model.module_for(("drafter", layout)))
    return Plans(config, variables, target, drafter)
