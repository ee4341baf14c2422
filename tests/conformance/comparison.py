"""Runs one of PyTorch's OpInfo samples on the CPU and on the device, and compares the two."""

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.conformance import leeway

TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 2e-2, torch.complex32: 5e-3}
USUAL_TOLERANCE = 1e-4


def arguments_on(device, sample):
    """A copy of the sample whose tensors keep their strides and offsets, and share memory as they did."""
    storages = {}

    def move(value):
        if isinstance(value, (str, torch.device)) and str(value) == "cpu":
            return device
        if not isinstance(value, torch.Tensor) or value.is_meta:
            return value
        plain = value.detach()
        if value.layout != torch.strided or value.is_conj() or value.is_neg() or value.numel() == 0:
            return plain.to(device, copy=True).requires_grad_(value.requires_grad)
        storage = value.untyped_storage()
        if storage.data_ptr() not in storages:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            storages[storage.data_ptr()] = whole.to(device, copy=True).untyped_storage()
        copy = torch.empty(0, dtype=value.dtype, device=device)
        copy.set_(storages[storage.data_ptr()], value.storage_offset(), value.shape, value.stride())
        return copy.requires_grad_(value.requires_grad)

    return tree_map(move, ((sample.input, *sample.args), sample.kwargs))


def forward(op, sample, arguments):
    return op(*arguments[0], **arguments[1])


def in_place(op, sample, arguments):
    op.inplace_variant(*arguments[0], **arguments[1])
    return arguments[0][0]


def into_outputs(op, sample, arguments):
    """Once into outputs that must grow, and once into every other element of larger ones."""
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    device = arguments[1].get("device") or next((each.device for each in tensors if not each.is_cpu), "cpu")
    plain = forward(op, sample, tree_map_only(torch.Tensor, torch.clone, arguments))
    results = tree_leaves(plain)
    empty = [torch.empty(0, dtype=each.dtype, device=device) for each in results]
    larger = [torch.ones(*each.shape, 2, dtype=each.dtype, device=device) for each in results]
    for outputs in (empty, [each[..., 1] for each in larger]):
        op(*arguments[0], **arguments[1], out=outputs[0] if isinstance(plain, torch.Tensor) else tuple(outputs))
    if device == "cpu" and leeway.reason(leeway.PLAIN_FORM_AS_REFERENCE, op.full_name, "out"):
        return results + [torch.stack([torch.ones_like(each), each], -1) for each in results]
    return empty + larger


def backward(op, sample, arguments):
    """The gradients of a fixed random sum of the outputs."""
    outputs = tree_leaves(sample.output_process_fn_grad(forward(op, sample, arguments)))
    outputs = [each for each in outputs if isinstance(each, torch.Tensor) and each.requires_grad]
    inputs = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor) and each.requires_grad]
    if not outputs:
        return []
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randn(each.shape, generator=generator).to(each.device, each.dtype) for each in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)


def _leaves(result):
    return tree_leaves(tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), result))


def _agrees(actual, expected, tolerance):
    if not (actual.is_floating_point() or actual.is_complex()):
        return actual == expected
    tolerance = max(tolerance, TOLERANCES.get(actual.dtype, USUAL_TOLERANCE))
    wide = torch.complex128 if actual.is_complex() else torch.float64
    return torch.isclose(actual.to(wide), expected.to(wide), tolerance, tolerance, equal_nan=True)


def _more_precise(run, op, sample, dtype):
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    arguments = arguments_on("cpu", sample)
    widened = tree_map_only(torch.Tensor, lambda each: each.to(wider) if each.dtype == dtype else each, arguments)
    return _leaves(run(op, sample, widened))


def compare(run, op, sample, dtype, tolerance, values, outputs):
    """An element may instead agree with the CPU's result in the next wider dtype, which the device rounds once."""
    expected = _leaves(run(op, sample, arguments_on("cpu", sample)))
    actual = _leaves(run(op, sample, arguments_on("webgpu", sample)))
    assert len(actual) == len(expected)
    for number, (ours, theirs) in enumerate(zip(actual[:outputs], expected[:outputs], strict=True)):
        if not isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"output {number}"
        if not values:
            continue
        ours, theirs = ours.to_dense(), theirs.to_dense()
        agrees = _agrees(ours, theirs, tolerance)
        if not agrees.all() and dtype.is_floating_point:
            agrees |= _agrees(ours, _more_precise(run, op, sample, dtype)[number], tolerance)
        assert agrees.all(), f"output {number} has {ours[~agrees][:4].tolist()}, not {theirs[~agrees][:4].tolist()}"
