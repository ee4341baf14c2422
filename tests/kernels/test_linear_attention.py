"""The kernels of recurrent layers, against transformers' own functions on the CPU."""

import pytest
import torch
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.support.helpers import DEVICE, FLOATS, assert_same, check, moved, sample, stat


def delta_inputs(steps, heads=2, key_depth=16, value_depth=8, batch=2, dtype=torch.float32):
    query, key = (sample(batch, steps, heads, key_depth, dtype=dtype) for _ in range(2))
    decay, beta = -torch.rand(batch, steps, heads) / 4, torch.rand(batch, steps, heads).to(dtype)
    value, state = sample(batch, steps, heads, value_depth, dtype=dtype), sample(batch, heads, key_depth, value_depth)
    return query, key, value, decay, beta, state


def delta_rule(query, key, value, decay, beta, state=None):
    rule = qwen.torch_recurrent_gated_delta_rule if query.shape[1] == 1 else qwen.torch_chunk_gated_delta_rule
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(query, key, value, g=decay, beta=beta, **options)


def mamba_inputs(steps):
    hidden, dt, decay = sample(2, steps, 4, 8), sample(2, steps, 4), -torch.rand(4)
    return hidden, dt, decay, sample(2, steps, 2, 12), sample(2, steps, 2, 12), sample(4), sample(2, 4, 8, 12)


def mamba(hidden, dt, decay, keys, queries, skip, state):
    options = {"D": skip, "initial_states": state, "dt_softplus": True, "return_final_states": True}
    return granite.mamba2_chunk_scan(hidden, dt, decay, keys, queries, chunk_size=16, **options)


def convolve(hidden, weight, bias):
    return qwen.causal_conv1d_fn(hidden, weight, bias, activation="silu")


def gradients(function):
    def run(*inputs):
        inputs = [each.detach().requires_grad_() for each in inputs]
        outputs = function(*inputs)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        return torch.autograd.grad(sum(each.sin().sum() for each in outputs), inputs)

    return run


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("steps", "key_depth", "value_depth"), [(1, 128, 128), (37, 128, 40), (5, 20, 12), (1, 4, 4), (3, 252, 12)]
)
def test_the_delta_rule_at_several_sizes(steps, key_depth, value_depth):
    inputs = delta_inputs(steps, key_depth=key_depth, value_depth=value_depth)
    assert check(delta_rule, *inputs, tolerance=1e-4) <= 2
    check(delta_rule, *inputs[:-1], tolerance=1e-4)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("steps", "key_depth", "value_depth"), [(1, 128, 128), (37, 20, 12), (3, 252, 12)])
def test_the_delta_rule_with_a_decay_for_each_channel(steps, key_depth, value_depth):
    kimi = pytest.importorskip("transformers.models.kimi_linear.modeling_kimi_linear")
    query, key, value, _, beta, state = delta_inputs(steps, key_depth=key_depth, value_depth=value_depth)

    def rule(*inputs):
        return kimi.recurrent_kimi_delta_attention(*inputs, output_final_state=True, use_qk_l2norm_in_kernel=True)

    assert check(rule, query, key, value, -torch.rand(key.shape) / 4, beta, state, tolerance=1e-4) <= 3


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_16_bit_inputs_keep_an_f32_state(dtype):
    inputs = delta_inputs(20, dtype=dtype)
    output, state = delta_rule(*moved(inputs, DEVICE))
    exact_output, exact_state = delta_rule(*(each.float() for each in inputs))
    assert_same(output, exact_output.to(dtype))
    assert_same(state, exact_state, 1e-4)


@pytest.mark.usefixtures("gpu_kernels")
def test_8192_steps_do_not_drift():
    query, key, value, decay, beta, _ = delta_inputs(8192, heads=1, key_depth=32, batch=1)
    check(delta_rule, query, key, value, decay / 1000, beta, tolerance=1e-4)


@pytest.mark.usefixtures("kernels")
def test_mamba_2_with_shared_keys():
    check(mamba, *mamba_inputs(21), tolerance=2e-4)


@pytest.mark.parametrize(("steps", "taps"), [(1, 4), (2, 4), (50, 3), (17, 1)])
def test_the_causal_convolution(steps, taps):
    assert check(convolve, sample(2, 70, steps), sample(70, taps), sample(70)) <= 2


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_of_the_convolution_moves_its_past_on(dtype, compiled):
    def step(hidden, past, weight):
        return qwen.causal_conv1d_update(hidden, past, weight, None, "silu"), past

    check(step, *(sample(*shape, dtype=dtype) for shape in ((2, 33, 1), (2, 33, 4), (33, 4))), compiled=compiled)


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (delta_rule, lambda: delta_inputs(19)),
        (delta_rule, lambda: delta_inputs(300, batch=1)[:-1]),
        (delta_rule, lambda: delta_inputs(1)),
        (mamba, lambda: mamba_inputs(19)),
        (convolve, lambda: (sample(2, 9, 19), sample(9, 4), sample(9))),
    ],
)
def test_gradients(function, inputs):
    check(gradients(function), *inputs(), tolerance=2e-3)


@pytest.mark.parametrize("place", ["cpu", DEVICE])
def test_compiled_graphs_use_the_kernel(place):
    inputs = delta_inputs(70)
    compiled = torch.compile(delta_rule, backend="webgpu", fullgraph=True)
    assert_same(compiled(*moved(inputs, place)), delta_rule(*inputs), 1e-4)
    assert 0 < stat("dispatches") <= 3


def test_a_compiled_backward_pass():
    inputs = delta_inputs(9)
    compiled = torch.compile(delta_rule, backend="webgpu", fullgraph=True)
    assert_same(gradients(compiled)(*moved(inputs, DEVICE)), gradients(delta_rule)(*inputs), 2e-3)


def test_sizes_that_the_kernel_does_not_take_run_as_ordinary_ops():
    check(delta_rule, *delta_inputs(1, key_depth=6), tolerance=1e-4)
    query, key, value, decay, *_ = moved(delta_inputs(1, key_depth=6), DEVICE)
    with pytest.raises(RuntimeError, match="multiple of 4"):
        torch.ops.torchwick.recur(query, key, value, decay, None, None, 1.0, None)
