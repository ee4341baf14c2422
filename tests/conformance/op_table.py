"""Turns the results of the OpInfo tests into the docs' table of ops."""

import textwrap
from collections import defaultdict
from fnmatch import fnmatchcase

import torch

COLUMNS = ["f32", "f16", "bf16", "i64", "i32", "u8", "bool", "c64", "backward", "inplace", "out"]
NOT_COUNTED = {
    "factorisations": [
        *(f"linalg.{name}" for name in ("cholesky*", "cond", "det*", "eig*", "householder_product", "inv*", "ldl_*")),
        *(f"linalg.{name}" for name in ("lstsq*", "lu*", "matrix_rank*", "pinv*", "polar", "qr", "slogdet", "solve*")),
        *("linalg.svd*", "linalg.tensorinv", "linalg.tensorsolve", "cholesky*", "geqrf", "logdet", "lu*", "norm.nuc"),
        *("ormqr", "pca_lowrank", "pinverse", "qr", "svd*", "triangular_solve"),
    ],
    "sparse": ["sparse.*", "to_sparse"],
    "`special.*`": ["special.*"],
}
PAGE = """# Ops

`make conformance` runs all of PyTorch's OpInfo database against the CPU, and writes this page. It takes every sample, a
non-contiguous copy of each, and the error inputs. This run used torch {torch} on {adapter}.

| figure | count |
| --- | ---: |
| pairs of an entry and a dtype, its f32 backward pass, in-place or `out=` form, or its error inputs | {cases:,} |
| with a wrong result, a missing error or a crash | {failed} |
| skipped | {skipped} |
| f32 entries, without {not_counted} | {counted} |
| of those, with no CPU fallback in any sample | {on_device} ({share:.1%}) |

Floats agree within 1e-4 in f32, 5e-3 in f16 and 2e-2 in bf16, relative plus absolute, with the CPU's result in the same
or the next wider dtype. [`leeway.py`](../tests/conformance/leeway.py) lists every skip and looser comparison, with its
reason.

## Beyond the table

- **Casts** between the table's dtypes and FP8 (`e4m3fn`, `e5m2` and their `fnuz` forms) run on the device. A cast to or
  from any other, such as float64, is a fallback. Such tensors keep their precision, since the CPU computes with them.
- **FFTs** take any length up to 2²². `linalg.solve` and `linalg.inv` take f32 matrices of up to 16 rows.
- **torchvision's** `nms`, `roi_align` and `deform_conv2d` run on the device, with their gradients, and in f32 under
  autocast. `nms` waits for the device at least once for every 2,048 boxes, and `roi_align` once if it has no
  `sampling_ratio`.

## Differences from the CPU

- Some kernels multiply an input by 0 where the CPU skips it, and 0 * NaN is NaN. So a NaN or an infinity can spoil more
  outputs: in the image of antialiased interpolation, and in the weight of a transposed convolution.
- Complex functions of an infinity may give NaN, where the CPU gives an infinity or a zero.
- An infinite input may give an infinity where the CPU's norms and `var_mean` give NaN.
- Attention and `multi_margin_loss` pass on a NaN that the CPU sometimes drops.
- Nearest interpolation always steps by the `scale_factor` that it is given. On small images the CPU ignores a factor
  whose output rounds to once or twice the input's size, such as 2.01, and then picks other pixels.

## Entirely on the device

{whole}

## At least partly on the CPU

✓ is on the device, and CPU means that some sample falls back. A blank is a dtype or form that the CPU lacks too.

| op | {columns} |
| --- |{rule}
{rows}
"""


def _mark(report):
    if not report.passed:
        return "**wrong**" if report.failed else "skipped"
    return "CPU" if dict(report.user_properties)["fell back"] else "✓"


def page(reports):
    marks = defaultdict(dict)
    for report in reports:
        name, _, kind = report.nodeid.partition("[")[2].removesuffix("]").rpartition("-")
        marks[name][kind] = _mark(report)
    left_out = [pattern for patterns in NOT_COUNTED.values() for pattern in patterns]
    counted = [
        row["f32"]
        for name, row in marks.items()
        if "f32" in row and not any(fnmatchcase(name, each) for each in left_out)
    ]
    rows = {name: [marks[name].get(kind, "") for kind in COLUMNS] for name in sorted(marks)}
    whole = [name for name, row in rows.items() if set(row) - {""} == {"✓"}]
    return PAGE.format(
        torch=torch.__version__.partition("+")[0],
        adapter=torch.webgpu.get_device_name(),
        cases=len(reports),
        failed=sum(report.failed for report in reports),
        skipped=sum(report.skipped for report in reports),
        not_counted=", ".join(NOT_COUNTED),
        counted=len(counted),
        on_device=counted.count("✓"),
        share=counted.count("✓") / max(len(counted), 1),
        whole=textwrap.fill(", ".join(f"`{name}`" for name in whole), 120),
        columns=" | ".join(COLUMNS),
        rule=" :-: |" * len(COLUMNS),
        rows="\n".join(
            f"| `{name}` | {' | '.join(row)} |" for name, row in rows.items() if name not in whole and any(row)
        ),
    )
