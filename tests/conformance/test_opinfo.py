"""PyTorch's own OpInfo database, against the CPU. Without --every-op, a seeded slice of it runs."""

import itertools
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from tests.conformance import comparison, leeway
from tests.support.helpers import stat

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "bool": torch.bool,
    "c64": torch.complex64,
}
# Each of these is in f32.
RUNS = {"backward": comparison.backward, "inplace": comparison.in_place, "out": comparison.into_outputs}
CASES_IN_SLICE, SAMPLES_IN_SLICE = 400, 6

pytestmark = [pytest.mark.usefixtures("allow_fallback", "gpu_kernels"), pytest.mark.filterwarnings("ignore")]


def kinds_of(op):
    kinds = [name for name, dtype in DTYPES.items() if op.supports_dtype(dtype, "cpu")]
    if op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu"):
        kinds.append("backward")
    if "f32" in kinds:
        kinds += ["inplace"] * (op.inplace_variant is not None) + ["out"] * op.supports_out
    return kinds + ["errors"] * (op.error_inputs_func is not None)


def pytest_generate_tests(metafunc):
    cases = [pytest.param(op, kind, id=f"{op.full_name}-{kind}") for op in op_db for kind in kinds_of(op)]
    if not metafunc.config.getoption("--every-op"):
        cases = random.Random(0).sample(cases, CASES_IN_SLICE)
    metafunc.parametrize(("op", "kind"), cases)


def raises(op, sample, device, run=comparison.forward):
    arguments = comparison.arguments_on(device, sample)
    try:
        run(op, sample, arguments)
        torch.webgpu.synchronize()
    except (RuntimeError, IndexError, ValueError, TypeError, AttributeError, AssertionError):
        return True
    return False


def check_errors(op):
    refused = [error for error in op.error_inputs("cpu") if raises(op, error.sample_input, "cpu")]
    assert [error.error_regex for error in refused if not raises(op, error.sample_input, "webgpu")] == []


def suits(op, kind, sample):
    """The samples are made for the plain form, and some suit no other."""
    if kind == "inplace" and sample.broadcasts_input:
        return False
    return kind not in ("inplace", "out") or not raises(op, sample, "cpu", RUNS[kind])


def check_samples(op, kind, most):
    dtype = DTYPES.get(kind, torch.float32)
    run = RUNS.get(kind, comparison.forward)
    name = op.full_name
    outputs = 1 if leeway.reason(leeway.FIRST_OUTPUT_ONLY, name, kind) else None
    for sample in itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=kind == "backward"), most):
        for each in (sample,) if leeway.reason(leeway.AS_GIVEN, name, kind) else (sample, sample.noncontiguous()):
            if not suits(op, kind, each):
                continue
            try:
                values = leeway.compares_values(name, kind, sample)
                comparison.compare(run, op, each, dtype, leeway.tolerance(name, kind), values, outputs)
            except Exception as error:
                raise AssertionError(f"{type(error).__name__}: {str(error)[:300]} in {each.summary()}") from error


def test_op(op, kind, request, record_property):
    if reason := leeway.reason(leeway.SKIPPED, op.full_name, kind):
        pytest.skip(reason)
    if kind == "errors":
        check_errors(op)
    else:
        check_samples(op, kind, None if request.config.getoption("--every-op") else SAMPLES_IN_SLICE)
    record_property("fell back", stat("cpu_fallbacks") > 0)
