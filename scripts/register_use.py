"""Compiles real models' shaders with Mesa's AMD and Intel compilers, and prints registers and spills by kernel.

No GPU is needed, and nothing runs: a shim makes each driver believe in one. It fails if a decode kernel spills,
or plain tiled attention.
"""

import argparse
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_AMD = ("libamdgpu_noop_drm_shim.so", "radeon_icd.json", {"RADV_DEBUG": "shaderstats"})
_INTEL = ("libintel_noop_drm_shim.so", "intel_icd.json", {"INTEL_DEBUG": "cs"})
_GPUS = {
    "RX 580": (*_AMD, {"AMDGPU_GPU_ID": "polaris10"}),
    "RX 6800": (*_AMD, {"AMDGPU_GPU_ID": "navi21"}),
    "RX 7900": (*_AMD, {"AMDGPU_GPU_ID": "navi31"}),
    "Iris Xe": (*_INTEL, {"INTEL_STUB_GPU_PLATFORM": "tgl"}),
    "Arc A770": (*_INTEL, {"INTEL_STUB_GPU_PLATFORM": "dg2"}),
}
# Only prompts, pictures and training use these.
_PROMPT_KERNELS = (
    "matmul",
    "convolution",
    "attention_matrices",
    "attention_skipped",
    "attention_to",
    "recurrence_chunk",
)


def generate_with_one_layer_of_each_model() -> None:
    import torch
    import torchwick
    import transformers
    from torchwick._extension import native
    from torchwick._weights import quantized, quantizing

    sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
    from models import SHAPES

    weights = [("qwen2.5-0.5b", None), ("qwen3-30b-a3b", "Q4_0"), ("qwen3.5-9b", "Q4_0")]
    for shape, block_type in weights + [("qwen3-8b", each) for each in (None, "Q8_0", "Q4_0", "Q4_K", "Q6_K")]:
        kinds = sorted(set(getattr(SHAPES[shape], "layer_types", ["full_attention"])))
        smaller = {"num_hidden_layers": len(kinds), "layer_types": kinds, "vocab_size": 32768}
        config = type(SHAPES[shape])(**SHAPES[shape].to_dict() | smaller)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        types = quantizing.block_types(model, block_type) if block_type else {}
        for name, meta in [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]:
            if kind := types.get(name):
                memory = torch.empty(
                    quantized.FORMATS[kind].bytes_for(meta.numel()), dtype=torch.uint8, device="webgpu"
                )
                tensor = native.as_quantized(memory, kind, meta.shape, meta.dtype)
            else:
                tensor = torch.empty_like(meta, device="webgpu")
            path, _, last = name.rpartition(".")
            setattr(model.get_submodule(path), last, torch.nn.Parameter(tensor, requires_grad=False))
        torchwick.optimize(model.eval())
        for rows, length in ((1, 6), (1, 600), (4, 6)):
            try:
                model.generate(torch.zeros(rows, length, dtype=torch.long), max_new_tokens=2, pad_token_id=1)
            except RuntimeError as error:
                # These drivers compile shaders, and run none.
                if "returns no token" not in str(error):
                    raise
        del model
        gc.collect()
        torch.webgpu.empty_cache()


def run_picture_and_training_layers() -> None:
    import torch
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock
    from torch import nn

    def on_device(module: nn.Module) -> nn.Module:
        return module.bfloat16().to_empty(device="webgpu")

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="webgpu")

    with torch.device("meta"):
        block = FluxSingleTransformerBlock(3072, 24, 128)
        convolution = nn.Sequential(nn.GroupNorm(32, 256), nn.SiLU(), nn.Conv2d(256, 256, 3, padding=1))
    with torch.no_grad():
        compiled = torch.compile(on_device(block), backend="webgpu")
        compiled(empty(1, 1024, 3072), empty(1, 256, 3072), empty(1, 3072), (empty(1280, 128).float(),) * 2)
        # A VAE's one head, and a UNet's short ones.
        for heads, depth in ((1, 512), (10, 64)):
            nn.functional.scaled_dot_product_attention(*(empty(1, heads, 4096, depth) for _ in range(3)))
    on_device(convolution)(empty(2, 256, 64, 64).requires_grad_()).sum().backward()
    query, key, value = (empty(1, heads, 2048, 128).requires_grad_() for heads in (32, 8, 8))
    nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).sum().backward()


def build_all_shaders() -> None:
    generate_with_one_layer_of_each_model()
    run_picture_and_training_layers()
    from torchwick._extension import native

    print(native.describe_kernels(0)["profile"])


def _use_in(log: str) -> tuple[int, int]:
    if amd := re.search(r"^VGPRs: (\d+)\nSpilled SGPRs: \d+\nSpilled VGPRs: (\d+)", log, re.MULTILINE):
        return int(amd[1]), int(amd[2])
    # The last width listed is the one that runs. Its registers are counted in the assembly.
    *_, last = re.finditer(r"^SIMD\d+ shader: .* (\d+):\d+ spills:fills", log, re.MULTILINE)
    return len(set(re.findall(r"\bg(\d+)\b", log[last.end() :]))), int(last[1])


def _compile_for(gpu: str, root: Path) -> tuple[str, dict[str, tuple[int, int]]]:
    """The profile that the GPU gets, and the most registers and spills of each kernel."""
    shim, manifest, *variables = _GPUS[gpu]
    (libraries,) = root.glob("usr/lib/*-linux-gnu")
    environment = {
        **os.environ,
        **variables[0],
        **variables[1],
        "LD_LIBRARY_PATH": str(libraries),
        "LD_PRELOAD": str(libraries / shim),
        "VK_DRIVER_FILES": str(root / "usr/share/vulkan/icd.d" / manifest),
        "MESA_SHADER_CACHE_DISABLE": "true",
        "TORCHWICK_EMULATE": "no-gpu",
        "TORCHWICK_PLAN_CACHE": "0",
        "TORCHWICK_DEBUG": "wgsl",
    }
    done = subprocess.run([sys.executable, __file__, "--child", root], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{gpu}: {done.stderr[-2000:]}")
    _, *parts = re.split(r"^// (\w+)\n(?=struct Params|enable )", done.stderr, flags=re.MULTILINE)
    kernels: dict[str, tuple[int, int]] = {}
    for name, log in zip(parts[::2], parts[1::2], strict=True):
        registers, spills = _use_in(log)
        most = kernels.get(name, (0, 0))
        kernels[name] = max(most[0], registers), max(most[1], spills)
    return done.stdout.split()[-1], kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the drivers, as gpu_compilers.sh unpacks them")
    parser.add_argument("--gpus", choices=_GPUS, nargs="+", default=list(_GPUS))
    parser.add_argument("--each-tiling", action="store_true", help="a row for each, in place of a kernel's worst")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return build_all_shaders()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        profiles, uses = zip(
            *pool.map(lambda gpu: _compile_for(gpu, options.root.resolve()), options.gpus), strict=True
        )
    rows: dict[str, list[tuple[int, int]]] = {}
    for column, use in enumerate(uses):
        for name, figures in use.items():
            kernel = name if options.each_tiling else re.sub(r"_?\d.*", "", name)
            row = rows.setdefault(kernel, [(0, 0)] * len(uses))
            row[column] = max(row[column][0], figures[0]), max(row[column][1], figures[1])

    print("| registers / spills |", " | ".join(options.gpus), "|\n| --- |" + " ---: |" * len(uses))
    print("| profile |", " | ".join(profiles), "|")
    for kernel, row in sorted(rows.items()):
        print(f"| `{kernel}` |", " | ".join(f"{used} / {spills}" if used else "" for used, spills in row), "|")
    spilling = [name for name, row in rows.items() if any(spills for _, spills in row)]
    if refused := [name for name in spilling if not name.startswith(_PROMPT_KERNELS)]:
        sys.exit(f"These must not spill: {', '.join(refused)}")


if __name__ == "__main__":
    main()
