"""Plans a sharding from config.json alone, and times one rank's part of it on this GPU.

python -m benchmarks.sharding FOLDER --gpus 4 --gib 64 --time 1x1000 32x1000

The timed rank has random weights, and its collectives run in a group of one, so they are free.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks.steps import STEPS, steady_state
from redshard_router.messages import Start
from redshard_router.settings import Settings
from redshard_server.models import weights
from redshard_server.models.place import Place
from redshard_server.parallel.layouts import Planner
from redshard_server.parallel.messages import Layout, Seat
from redshard_server.parallel.rank import Rank
from redshard_server.worker.startup import Post, start_worker


class Alone(Place):
    """The first rank, which keeps the residual stream alive, doing the others' work as well."""

    def gather(self, x: Tensor) -> Tensor:
        return Place(group=self.group).gather(x).repeat(1, self.ranks)

    @contextmanager
    def adding_to(self, x: Tensor) -> Iterator[None]:
        torch.zeros_like(x)
        yield
        self.sum(x)


def fill_randomly(declared: weights.Weights) -> None:
    for stack in declared._stacks:
        stack.target.normal_(stack.target.ndim == 1, 0.02)


def time_one_rank(settings: Settings, layout: Layout, cases: list[str]) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(weights, "open_checkpoint", lambda *_, **__: {}),
        patch.multiple(weights.Weights, check=lambda *_, **__: None, fill=fill_randomly),
    ):
        rank = Rank(Seat(0, 1, "cuda:0", "nccl", f"{folder}/store", 1))
        place = Alone(0, layout.tensor, group=dist.new_group([0], backend="nccl"))
        start = Start(settings, settings.model, 2**30)
        worker, capacity, _ = start_worker(start, Post(rank.device, place))
        print(f"{torch.cuda.get_device_name()}: a step reads {capacity.weight_bytes / 1e9:.2f} GB")
        for case in cases:
            step = steady_state(worker, capacity, case)
            seconds = [update.step[1] for _ in range(STEPS) if (update := step()).step]
            print(f"{case}: {statistics.median(seconds) * 1e3:.2f} ms a step", flush=True)
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--gpus", type=int, default=4)
    parser.add_argument("--gib", type=float, default=64, help="the memory of each")
    parser.add_argument("--time", nargs="+", metavar="CASE", help="as benchmarks.steps takes them")
    args = parser.parse_args()
    settings = Settings(model=args.folder, kv_cache_tokens=1 << 16, speculate=0)
    planner = Planner(Path(args.folder), settings, torch.device("cuda"))
    memory = args.gib * 2**30 * settings.gpu_memory_utilization
    print((layout := planner.choose(args.gpus, memory)).flags)
    for stage, part in enumerate(planner.footprints(layout)):
        print(
            f"each rank of stage {stage}: {part.weights / 2**30:.2f} GiB of weights, and "
            f"{part.tokens(memory)} KV tokens of {part.token_bytes / 1024:.0f} KiB"
        )
    if args.time and layout.stages > 1:
        parser.error("a pipeline's stage cannot be timed alone")
    if args.time:
        time_one_rank(settings, layout, args.time)


if __name__ == "__main__":
    main()
