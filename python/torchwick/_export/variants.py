"""The kinds of adapter that an export is compiled for. A page takes the first that its adapter can run."""

import warnings
from dataclasses import dataclass
from typing import Any

from torchwick._export.folder import DataFiles
from torchwick._export.graphs import Graphs
from torchwick._export.programs import Program
from torchwick._extension import native

_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Variant:
    """The defaults are the specification's."""

    name: str
    # A row of csrc/kernels/profile.cpp.
    profile: str
    subgroup_size: int = 1
    storage_buffers: int = 8
    workgroup_bytes: int = 16 * _KIB
    binding_bytes: int = 128 * _MIB
    buffer_bytes: int = 256 * _MIB
    # Whether it counts on exact halves, IEEE arithmetic and quick products of bytes, none of which WGSL promises.
    is_trusting: bool = False

    def capabilities(self) -> Any:
        made = native.Capabilities()
        made.min_subgroup_size, made.max_storage_buffers = self.subgroup_size, self.storage_buffers
        made.max_binding_bytes, made.max_buffer_bytes = self.binding_bytes, self.buffer_bytes
        made.max_workgroup_bytes = self.workgroup_bytes
        made.has_exact_halves = made.has_ieee_math = made.has_byte_products = self.is_trusting
        return made

    def needs(self) -> dict[str, Any]:
        return {
            "fallbackAdapter": self.profile == "software",
            "features": ["subgroups"] if self.subgroup_size > 1 else [],
            "languageFeatures": ["packed_4x8_integer_dot_product"] if self.is_trusting else [],
            "subgroupSize": self.subgroup_size,
            "limits": {
                "maxStorageBuffersPerShaderStage": self.storage_buffers,
                "maxComputeWorkgroupStorageSize": self.workgroup_bytes,
                "maxStorageBufferBindingSize": self.binding_bytes,
                "maxBufferSize": self.buffer_bytes,
            },
        }


_LARGE: dict[str, Any] = {"binding_bytes": 1024 * _MIB, "buffer_bytes": 1024 * _MIB}
_WIDE: dict[str, Any] = _LARGE | {"subgroup_size": 32, "workgroup_bytes": 32 * _KIB}
VARIANTS = (
    Variant("software", "software"),
    Variant("subgroups-32-ieee", "discrete", storage_buffers=16, is_trusting=True, **_WIDE),
    Variant("subgroups-32", "integrated", storage_buffers=10, **_WIDE),
    # More workgroup memory would bring tiled attention, which a weak shader compiler takes minutes over.
    Variant("subgroups-4", "narrow", subgroup_size=4, storage_buffers=10, **_LARGE),
    Variant("core", "narrow"),
)


def _program(variant: Variant, sizes: dict[str, int]) -> Program:
    return Program(sizes, variant.binding_bytes, variant.buffer_bytes, uses_subgroups=variant.subgroup_size > 1)


def _compiled(variant: Variant, graphs: Graphs) -> dict[str, Any]:
    program = _program(variant, graphs.sizes())
    plans = graphs.module_for(variant.capabilities(), variant.profile).plans()
    for name in graphs.by_name:
        program.add(name, *plans[name])
    return program.as_json(whole=graphs.variables)


def _probe(variant: Variant) -> dict[str, Any]:
    program = _program(variant, {"@failures": native.PROBE_BYTES})
    program.add("probe", variant.capabilities().probe(), ["@failures"])
    return program.as_json(whole=["@failures"])


def write_variants(graphs: Graphs, files: DataFiles) -> list[dict[str, Any]]:
    """Returns their entries for the manifest. A model may be too large for those with small limits."""
    entries, refusals = [], {}
    for variant in VARIANTS:
        try:
            program = files.write_json(variant.name, _compiled(variant, graphs))
        except RuntimeError as error:
            refusals[variant.name] = str(error)
            continue
        has_probe = variant.subgroup_size > 1 or variant.is_trusting
        probe = files.write_json(f"{variant.name}-probe", _probe(variant)) if has_probe else None
        entries.append({"name": variant.name, "needs": variant.needs(), "probe": probe, "program": program})
    if not entries:
        raise ValueError(f"cannot export this model: {next(reversed(refusals.values()))}")
    for name, reason in refusals.items():
        warnings.warn(f'the export has no variant "{name}", so fewer GPUs can run it: {reason}', stacklevel=2)
    return entries
