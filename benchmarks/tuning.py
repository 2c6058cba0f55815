"""Compares step times under the GPU's shipped table, and after a first start that lacks it.

python -m benchmarks.tuning FOLDER

FOLDER needs only a config.json, as the weights are random. Each variant runs in a new process, with
empty caches. The cases are those of benchmarks.steps. Exits with 1 if tuning falls short of 95%.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch

from benchmarks.steps import steady_state
from redshard_kernels.tables import TABLES
from redshard_router.engine.plan import Capacity, Worker
from redshard_router.messages import Start
from redshard_router.settings import Settings
from redshard_server.logs import configure_logging
from redshard_server.models import weights
from redshard_server.models.formats import stack
from redshard_server.worker.startup import start_worker

CASES = "1x256 8x2000 32x1000 64x720 128x300 256x150 1x16000 64x300+192 1x16+8000"
VARIANTS = ("shipped", "tuned", "untuned")
TARGET = 0.95


def random_like(part: torch.Tensor, device: torch.device) -> torch.Tensor:
    values = torch.ones_like(part, device=device)
    return values if part.ndim == 1 else values.normal_(0, 0.02)


def best_step(worker: Worker, capacity: Capacity, case: str) -> float:
    step, seconds = steady_state(worker, capacity, case), list[float]()
    for _ in range(2):  # these were planned before the case began
        step()
    while len(seconds) < 24 and sum(seconds) < 1:
        if timing := step().step:
            seconds.append(timing[1])
    return min(seconds)


def run(variant: str, args: argparse.Namespace) -> list[float]:
    settings = Settings(
        speculate=0,
        model=args.folder,
        quantize=args.quantize,
        kv_cache_tokens=args.kv_cache_tokens,
        auto_tune=variant == "tuned",
    )
    with (
        tempfile.TemporaryDirectory() as cache,
        patch.dict(os.environ, XDG_CACHE_HOME=cache, TRITON_CACHE_DIR=cache),
        patch.dict(TABLES, clear=variant != "shipped"),
        patch.object(weights, "open_checkpoint", return_value={}),
        patch.object(weights.Weights, "check"),
        patch.object(stack, "upload", random_like),
    ):
        start = time.perf_counter()
        worker, capacity, _ = start_worker(Start(settings, args.folder, 2**30))
        took = time.perf_counter() - start
        print(f"{variant}: ready in {took:.0f} s, {capacity.free_tokens} free tokens", flush=True)
        return [best_step(worker, capacity, case) for case in args.cases]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("cases", nargs="*", default=CASES.split())
    parser.add_argument("--quantize")
    parser.add_argument("--kv-cache-tokens", type=int, default=64_000)
    args = parser.parse_args()
    configure_logging()
    times = {}
    for variant in VARIANTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            times[variant] = process.submit(run, variant, args).result()
        for case, shipped, own in zip(args.cases, times["shipped"], times[variant], strict=True):
            print(f"  {case:12}{own * 1e3:9.3f} ms {shipped / own:7.1%}", flush=True)
    return int(any(a / b < TARGET for a, b in zip(times["shipped"], times["tuned"], strict=True)))


if __name__ == "__main__":
    sys.exit(main())
