"""Two ranks with their tensors on the device, over gloo."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.helpers import run_python

RANK = """
    import sys, torch, torchwick
    import torch.distributed as dist
    import torch.distributed.checkpoint as checkpoints

    rank, folder = int(sys.argv[1]), sys.argv[2]
    # Rank 1 leaves the choice of the back end to torch.
    dist.init_process_group(["gloo", None][rank], store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)

    def collectives(device):
        own = lambda: torch.arange(4.0, device=device) + 10 * rank
        summed, largest, sent, received, whole = own(), own().view(2, 2).T, own(), own(), torch.empty(8, device=device)
        dist.all_reduce(summed)
        dist.all_reduce(largest, dist.ReduceOp.MAX, async_op=True).wait()
        dist.broadcast(sent, 1)
        dist.all_gather(parts := [own(), own()], own())
        dist.all_gather_into_tensor(whole, own())
        dist.reduce_scatter(share := own(), [own(), 2 * own()])
        for work in [dist.irecv(received, 1 - rank), dist.isend(own(), 1 - rank)]:
            work.wait()
        dist.barrier()
        return [each.tolist() for each in (summed, largest, sent, received, whole, share, *parts)]

    assert collectives("webgpu") == collectives("cpu")

    def trained(device, **options):
        torch.manual_seed(rank)
        inner = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
        model = torch.nn.parallel.DistributedDataParallel(inner.to(device), **options)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(5, 4).to(device)).square().mean().backward()
            optimizer.step()
        return inner.state_dict()

    expected = trained("cpu")
    for options in ({}, {"device_ids": [0], "find_unused_parameters": True, "gradient_as_bucket_view": True}):
        torch.testing.assert_close(state := trained("webgpu", **options), expected, check_device=False)

    checkpoints.save({"weight": state["0.weight"]}, checkpoint_id=f"{folder}/saved")
    checkpoints.load(loaded := {"weight": torch.zeros(3, 4, device="webgpu")}, checkpoint_id=f"{folder}/saved")
    assert loaded["weight"].equal(state["0.weight"])
    stats = torch.webgpu.stats()
    assert stats["dispatches"] > 0 == stats["cpu_fallbacks"]
    dist.destroy_process_group()
"""


def test_collectives_data_parallel_training_and_checkpoints_equal_the_cpus(tmp_path):
    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(lambda rank: run_python(RANK, rank, tmp_path, timeout=90), range(2)))
    assert [each.returncode for each in ranks] == [0, 0], [each.stderr for each in ranks]
