"""Gives a C++ session its plans. One that its module lacks is traced when the session first asks for it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchwick._decoding.model import Model
from torchwick._decoding.passes import DrafterPasses, TargetPasses
from torchwick._decoding.sampling import Sampler
from torchwick._decoding.state import State
from torchwick._decoding.variables import Variables
from torchwick._extension import core, native

# Is given a plan's key and a function that traces it, which takes whether to build the shaders of other sizes too.
Guard = Callable[[core.PlanKey, Callable[[bool], None]], None]


def named_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_buffers(), *model.named_parameters()])


def new_module(model: torch.nn.Module, saved: bytes = b"") -> native.Module:
    """Its weights have the names that they have in the model."""
    return native.Module(named_tensors(model), saved)


def fields_of(config: core.Config) -> dict[str, Any]:
    names = [name for name, each in vars(type(config)).items() if isinstance(each, property) and each.fset]
    return {name: getattr(config, name) for name in names} | {"draft_method": config.draft_method.value}


def serves_many_sizes(key: core.PlanKey) -> bool:
    """Such a plan keeps to kernels whose shaders can be built ahead."""
    return key.kind == "prefill" or (key.has_one_capacity and key.width == 1)


@dataclass
class Part:
    """The target model, or its drafter."""

    model: Model
    state: State
    module: native.Module
    # Around the tracing of the model's own code.
    guard: Guard = lambda key, trace: trace(False)
    # The leading sizes of its position ids.
    axes: tuple[int, ...] = ()


class Plans:
    def __init__(
        self,
        config: core.Config,
        variables: Variables,
        target: Part,
        drafter: Part | None = None,
        agree_on_tokens: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.config, self.variables = config, variables
        self.parts = [target, drafter] if drafter else [target]
        self._sampler = Sampler(config, variables, target.model, agree_on_tokens)
        self.passes: list[Any] = [
            kind(config, variables, part.model, part.state, part.axes)
            for kind, part in zip((TargetPasses, DrafterPasses), self.parts, strict=False)
        ]
        self.instances = [native.Instance(part.module, variables.sequences.device) for part in self.parts]
        for part, instance in zip(self.parts, self.instances, strict=True):
            fixed = part.state.recurrent_tensors() | part.state.cross_tensors()
            named = {f"@{name}": tensor for name, tensor in fixed.items()}
            for name, tensor in (variables.by_name() | named).items():
                instance.bind(name, tensor)
            if config.block_size:
                self._bind_caches(part, instance)

    def _bind_caches(self, part: Part, instance: native.Instance) -> None:
        for name, tensor in part.state.cache_tensors().items():
            instance.bind(f"@{name}", tensor, may_grow=True)

    def grow(self, capacity: int) -> None:
        for part, instance in zip(self.parts, self.instances, strict=True):
            # So that each old tensor is freed as soon as it has been copied.
            for name in list(part.state.cache_tensors()):
                instance.unbind(f"@{name}")
            part.state.grow(capacity)
            self._bind_caches(part, instance)

    def trace(self, key: core.PlanKey, input_bytes: int) -> None:
        instance, passes = self.instances[key.of_drafter], self.passes[key.of_drafter]
        is_pass = hasattr(passes, key.kind)
        body = functools.partial(getattr(passes if is_pass else self._sampler, key.kind), key)
        options = native.PREFILL if serves_many_sizes(key) else native.DECODE

        def trace(sizes_vary: bool) -> None:
            with torch.no_grad():
                # With few buckets, most of those shaders would never be used.
                instance.trace(
                    key.name, body, input_bytes // 4, options, sizes_vary and not self.config.has_few_buckets
                )

        if is_pass:
            self.parts[key.of_drafter].guard(key, trace)
        else:
            trace(False)

    def build_shaders(self) -> None:
        """A plan that has only been traced gets its shaders when it is first run."""
        for part in self.parts:
            part.module.build_shaders()

    def _core_instances(self) -> tuple[core.Instance, core.Instance | None]:
        return self.instances[0].core, self.instances[1].core if len(self.instances) > 1 else None

    def session(self, draft_costs: dict[int, float] | None = None, **hooks: Any) -> core.Session:
        """`hooks` are those of csrc/generate/session.h. None of them may hold the session, or it is never freed."""
        given = SimpleNamespace(**dict.fromkeys(("see_scores", "run_picture", "agree")) | hooks, grow=self.grow)
        return core.Session(self.config, *self._core_instances(), self.trace, given, draft_costs or {})

    def conversation(self, options: core.GeneratorOptions) -> core.Conversation:
        return core.Conversation(self.config, *self._core_instances(), self.trace, self.grow, options)
