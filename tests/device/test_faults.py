"""Each fault happens in a child process, under a time limit."""

import json
import sys

import pytest
import torch

from tests.support.children import passes
from tests.support.helpers import DEVICE, run_python


def test_a_budget_bounds_memory_and_the_device_works_after_passing_it():
    passes(
        """
        import pytest, torch, torchwick
        held = []
        with pytest.raises(torch.OutOfMemoryError, match="TORCHWICK_MEMORY_LIMIT"):
            for count in range(100):
                held.append(torch.full((2**18,), count, dtype=torch.int32, device="webgpu"))
        assert [each[-1].item() for each in held] == list(range(8))
        with pytest.raises(torch.OutOfMemoryError):
            held[0].sort()
        held.clear()
        assert torch.ones(2**20, device="webgpu").sum().item() == 2**20
        assert torch.webgpu.max_memory_reserved() <= 2**23
        """,
        TORCHWICK_MEMORY_LIMIT=str(2**23),
    )


def test_a_budget_that_is_no_number_is_named():
    done = run_python("import torch, torchwick; torch.ones(1, device='webgpu')", TORCHWICK_MEMORY_LIMIT="8G")
    assert 'TORCHWICK_MEMORY_LIMIT is "8G"' in done.stderr


def test_a_lost_device_raises_from_commands_encoded_ahead():
    passes("""
        import pytest, torch, torchwick
        native = torchwick._extension.native
        tensors = [torch.ones(1, 8, device="webgpu"), torch.eye(8, device="webgpu")]
        def multiply():
            for _ in range(60):
                tensors[0].copy_(tensors[0] @ tensors[1])
        instance = native.Instance(native.Module({}), tensors[0].device)
        instance.trace("multiply", lambda _: multiply())
        for _ in range(3):
            instance.run("multiply")
        assert native.encoded_ahead() > 0
        native.lose_device()
        with pytest.raises(RuntimeError, match="was lost"):
            instance.run("multiply")
    """)


@pytest.mark.parametrize("pending", ["x.sum().item()", "x.add_(1)", "x.copy_(torch.ones(9))"])
@pytest.mark.slow_except("x.add_(1)")
def test_a_lost_device_raises_on_every_later_call(pending):
    passes(f"""
        import pytest, torch, torchwick
        x = torch.ones(9, device="webgpu")
        {pending}
        torchwick._extension.native.lose_device()
        for use in [x.cpu, x.sum, x.clone, torch.webgpu.synchronize, lambda: torch.ones(9).to("webgpu")] * 2:
            with pytest.raises(RuntimeError, match="was lost"):
                use()
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_child_gets_an_error_and_loaders_work():
    passes("""
        import os, pytest, torch, torchwick
        x = torch.ones(3, device="webgpu") * 2
        if os.fork() == 0:
            for use in (x.cpu, x.sum, lambda: torch.ones(1, device="webgpu")):
                with pytest.raises(RuntimeError, match="spawn"):
                    use()
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
        loader = torch.utils.data.DataLoader(range(6), 3, **options)
        assert sum(batch.to("webgpu") * x for batch in loader).tolist() == [6, 10, 14]
    """)


@pytest.mark.parametrize("wait", ["x.cpu()", "torch.webgpu.synchronize()"])
@pytest.mark.slow_except("x.cpu()")
def test_other_threads_run_during_a_wait(wait):
    passes(f"""
        import sys, threading, torch, torchwick
        x = torch.eye(256 if torch.webgpu.get_device_properties().kind == "software" else 4096, device="webgpu")
        for _ in range(8):
            x = x @ x
        # The other thread can then run only when this one gives the lock up.
        sys.setswitchinterval(1000)
        gate, ran = threading.Event(), []
        threading.Thread(target=lambda: ran.append(gate.wait())).start()
        gate.set()
        {wait}
        assert ran
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_thousand_changing_shapes_leave_memory_flat():
    output = passes("""
        import json, resource, torch, torchwick
        source, figures = torch.randn(12000, 4, device="webgpu"), []
        for step in range(10000):
            x = source[: 2000 + step * 7919 % 10000]
            total = (x * step).sum(0)
            if step % 50 == 0:
                total.cpu()
            if step in (6999, 9999):
                pages = int(open("/proc/self/statm").read().split()[1])
                figures.append([pages * resource.getpagesize(), torch.webgpu.memory_reserved()])
        print(json.dumps(figures))
    """)
    (host_before, device_before), (host, device) = json.loads(output)
    assert host - host_before < 8 * 2**20
    assert device - device_before < 2**20


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_converting_upload_takes_little_host_memory():
    passes("""
        import re, torch, torchwick
        def peak():
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        source, target = torch.ones(2**26, dtype=torch.bfloat16), torch.zeros(2**26, device="webgpu")
        assert target[-1].item() == 0
        before = peak()
        assert target.copy_(source)[-1].item() == 1
        assert peak() - before < target.nbytes / 2
    """)


def test_thousands_of_ops_between_readbacks_are_submitted_in_parts():
    x = torch.zeros(2, device=DEVICE)
    for _ in range(5000):
        x += 1
    assert torch.webgpu.stats()["submits"] > 5
    assert x.tolist() == [5000, 5000]


@pytest.mark.skipif(torch.__version__ < "2.14", reason="needs torch's registry of device profilers")
def test_the_profiler_shows_kernels_under_their_ops(tmp_path):
    passes(f"""
        import torch, torchwick
        from torch.profiler import ProfilerActivity, profile
        x = torch.randn(96, 96, device="webgpu")
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.PrivateUse1]) as profiler:
            (x @ x).sum(0)
        times = {{row.key: row.device_time_total for row in profiler.key_averages()}}
        (kernel,) = (name for name in times if name.startswith("matmul_"))
        assert times["aten::mm"] == times[kernel] > 0, times
        assert times["aten::sum"] == times["reduce_add"] > 0, times
        profiler.export_chrome_trace({str(tmp_path / "trace.json")!r})
    """)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert any(each["name"].startswith("matmul_") for each in events if each.get("cat") == "kernel")
