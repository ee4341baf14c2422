import copy
import io
import pickle
import threading

import pytest
import torch

from tests.support.helpers import DEVICE, FLOATS, INTEGERS, assert_same, check, run_python, sample, stat

ALL_DTYPES = [*FLOATS, *INTEGERS, torch.bool, torch.float64, torch.complex64]


@pytest.mark.parametrize("dtype", ALL_DTYPES)
def test_transfers_keep_values_in_any_layout(dtype):
    source = sample(5, 7).to(dtype)
    on_device = source.to(DEVICE)
    for view in (lambda x: x, lambda x: x.t(), lambda x: x[1:4, 1::2], lambda x: x[2, 3], lambda x: x[:0]):
        assert view(on_device).cpu().equal(view(source))
    patch = sample(3).to(dtype)
    on_device[1, 1:4] = source[1, 1:4] = patch
    assert on_device.cpu().equal(source)


@pytest.mark.parametrize(
    "factory",
    [
        lambda device: torch.zeros(3, 5, dtype=torch.bfloat16, device=device),
        lambda device: torch.full((7,), -(2**40), device=device),
        lambda device: torch.arange(3, 40, 7, device=device),
        lambda device: torch.arange(0, 1, 0.125, device=device),
        lambda device: torch.eye(4, 6, device=device),
        lambda device: torch.linspace(-1, 2, 9, device=device),
        lambda device: torch.tensor([[True, False, True]], device=device),
    ],
)
def test_factories(factory):
    made = factory(DEVICE)
    assert made.device == torch.device("webgpu:0")
    assert_same(made, factory("cpu"))


def test_views_share_memory_and_cost_no_dispatch():
    base = torch.zeros(4, 6).to(DEVICE)
    view = base.t().unsqueeze(0)[:, 1:5:2].expand(1, 2, 4)
    assert stat("dispatches") == 0
    view.add_(1)
    assert base.cpu()[0].tolist() == [0, 1, 0, 1, 0, 0]


def test_printing():
    assert repr(torch.tensor([1.5, -2], device=DEVICE)) == "tensor([ 1.5000, -2.0000], device='webgpu:0')"
    assert f"{torch.tensor(3, device=DEVICE)}" == "3"


def test_save_and_load_keep_the_device_and_shared_memory():
    base = sample(4, 5, dtype=torch.bfloat16).to(DEVICE)
    file = io.BytesIO()
    torch.save([base, base[1]], file)
    whole, row = torch.load(io.BytesIO(file.getvalue()))
    assert whole.device == base.device
    assert whole.equal(base)
    row.zero_()
    assert not whole[1].any()
    assert torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0].equal(base.cpu())


def test_loading_a_cpu_file_onto_the_device():
    source, file = sample(9), io.BytesIO()
    torch.save(source, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=DEVICE)
    assert loaded.device.type == DEVICE
    assert_same(loaded, source)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))])
def test_copies_are_independent(duplicate):
    original = torch.ones(3, device=DEVICE)
    assert duplicate(original).add_(1).tolist() == [2, 2, 2]
    assert original.tolist() == [1, 1, 1]


def test_an_upload_does_not_overtake_queued_work():
    x = torch.ones(100, device=DEVICE)
    doubled = x * 2
    x.copy_(torch.zeros(100))
    assert doubled.sum().item() == 200


def test_device_queries():
    assert torch.webgpu.is_available()
    assert torch.webgpu.device_count() == torch.accelerator.device_count() >= 1
    assert torch.accelerator.current_accelerator().type == DEVICE
    assert torch.webgpu.get_device_name("webgpu:0") == torch.webgpu.get_device_properties(0).name != ""
    with torch.webgpu.device(0):
        assert torch.webgpu.current_device() == torch.accelerator.current_device_index() == 0
    torch.accelerator.synchronize()


def test_memory_figures_follow_tensors():
    torch.webgpu.empty_cache()
    torch.webgpu.reset_peak_memory_stats()
    before = torch.webgpu.memory_allocated()
    block = torch.zeros(2**20, device=DEVICE)
    assert torch.webgpu.memory_allocated() == before + block.nbytes
    del block
    assert torch.webgpu.memory_allocated() == before
    assert torch.webgpu.memory_reserved() == torch.webgpu.max_memory_allocated() == before + 2**22
    torch.webgpu.empty_cache()
    assert torch.webgpu.memory_reserved() == before


def test_the_pool_keeps_the_sizes_that_come_back_and_no_others():
    def reserved_after(mebibytes):
        for each in mebibytes:
            torch.empty(each * 2**20, dtype=torch.uint8, device=DEVICE)
        return (torch.webgpu.memory_reserved() - before) / 2**20

    torch.webgpu.empty_cache()
    before = torch.webgpu.memory_reserved()
    assert reserved_after([40, 50, 60, 80]) <= 80 + 64
    assert reserved_after([40, 50, 60, 80] * 4) == 230
    torch.webgpu.empty_cache()


def test_stats_count_and_reset():
    (torch.ones(10).to(DEVICE) + 1).cpu()
    expected = {"dispatches": 1, "submits": 1, "readbacks": 1, "bytes_uploaded": 40, "bytes_downloaded": 40}
    assert torch.webgpu.stats().items() >= expected.items()
    torch.webgpu.reset_stats()
    assert set(torch.webgpu.stats().values()) == {0}


def test_autograd():
    def gradients(x, weight):
        weight.requires_grad_()
        return torch.autograd.grad((x @ weight).tanh().softmax(-1)[:, 0].sum(), weight)

    check(gradients, sample(5, 8), sample(8, 3))


def test_threads_share_the_device():
    totals = {}

    def count(step):
        x = torch.zeros(50, device=DEVICE)
        for _ in range(50):
            x = x + step + (x[0].item() - x[1])
        totals[step] = x[7].item()

    threads = [threading.Thread(target=count, args=(step,)) for step in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {step: 50 * step for step in range(4)}


def test_no_accelerator_function_ends_the_process():
    code = """
        import contextlib, inspect, torch, torchwick
        x = torch.ones(2, device="webgpu")
        for name, function in inspect.getmembers(torch.accelerator, inspect.isfunction):
            with contextlib.suppress(TypeError, RuntimeError):
                function()
        print(x.sum().item())
    """
    assert run_python(code).stdout == "2.0\n"


@pytest.mark.parametrize(
    ("shape", "dtype", "order"),
    [
        ((1, 1501, 1501), torch.float16, (0, 1, 2)),
        ((3, 1501, 1501), torch.int8, (0, 1, 2)),
        ((1500, 1, 1000), torch.float32, (2, 1, 0)),
    ],
)
def test_large_uploads_are_converted_and_broadcast(shape, dtype, order):
    target = torch.empty(shape, dtype=dtype, device=DEVICE).permute(order)
    for source in (sample(*target.shape, dtype=torch.int16), sample(target.shape[-1], dtype=torch.int16)):
        assert target.copy_(source).cpu().equal(source.to(dtype).expand(target.shape))
