"""NCCL inside a graph, as far as one GPU can show it: in a group of one."""

import pytest
import torch
import torch.distributed as dist

from redshard_server.models.place import Place
from redshard_server.parallel.messages import Seat
from redshard_server.parallel.rank import Rank
from redshard_server.worker.graphs import Graphs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_collectives_are_captured_and_replayed_and_never_hold_the_host(tmp_path):
    Rank(Seat(0, 1, "cuda:0", "nccl", str(tmp_path / "store"), 1))
    try:
        group, graphs = dist.new_group([0], backend="nccl"), Graphs()
        x, out = torch.ones(2, 4, 1024, device="cuda")
        triple = dist._make_nccl_premul_sum(3.0)  # a plain sum of one would launch nothing

        def step():
            dist.all_reduce(x, triple, group)
            out.copy_(Place(group=group).gather(x))

        with graphs.capturing():
            graphs.run("step", step)
        for value in (2, 5):
            x.fill_(value)
            graphs.run("step", step)
            assert out.unique().tolist() == [3 * value]
        assert graphs.replays == 2

        step()
        busy = torch.cuda.Event()
        torch.cuda._sleep(2_000_000_000)
        busy.record()
        step()
        dist.broadcast(x, group=group, group_src=0)
        send = dist.broadcast(x, group=group, group_src=0, async_op=True)
        assert not busy.query()
        send.wait()
    finally:
        dist.destroy_process_group()
