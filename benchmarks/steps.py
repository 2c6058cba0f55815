"""Times the engine's steps without HTTP: device time, host time, and where a GPU step goes.

python -m benchmarks.steps FOLDER 1x256 32x1000 64x720+192 --profile

A case is REQUESTSxCONTEXT, and +N adds a prompt of N tokens to every step.
"""

import argparse
import itertools
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import get_args

import torch
from msgspec.structs import replace

from redshard_router.engine.grammars import Grammars
from redshard_router.engine.loop import StepLoop
from redshard_router.engine.plan import Capacity, Masks, PendingStep, StepPlan, StepResult, Worker
from redshard_router.engine.scheduler import Scheduler
from redshard_router.messages import Request, Start, Update
from redshard_router.settings import PackingName, Settings
from redshard_router.wire import frame
from redshard_server.worker.startup import start_worker

STEPS = 32


class Stopwatch:
    """A worker that adds up the time spent waiting for the device."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.waited = worker, 0.0

    def forward(self, plan: StepPlan) -> None:
        self.worker.forward(plan)

    def sample(self, masks: Masks | None) -> PendingStep:
        pending = self.worker.sample(masks)

        def result() -> StepResult:
            start = time.perf_counter()
            done = pending.result()
            self.waited += time.perf_counter() - start
            return done

        return SimpleNamespace(result=result)


def steady_state(worker: Worker, capacity: Capacity, case: str) -> Callable[[], Update]:
    requests, context, *extra = map(int, re.split("[x+]", case))
    scheduler, ids = Scheduler(capacity, Grammars(vocabulary=SimpleNamespace)), itertools.count()
    loop = StepLoop(scheduler, worker)

    def add(length: int, new: int) -> None:
        scheduler.add(Request(next(ids), random.choices(range(1000), k=length), new))

    for index in range(requests):  # from half the context to one and a half times it
        add(context // 2 + context * (2 * index + 1) // (2 * requests), 1000)
    while (update := loop.step()).waiting or not update.step or update.step[0] != "decode":
        pass
    scheduler.capacity = replace(capacity, free_tokens=capacity.step_tokens)

    def step() -> Update:
        for length in extra:
            add(length, 1)
        return loop.step()

    return step


def print_kernels(step: Callable[[], Update], steps: int = 4) -> None:
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    events = [event for event in profile.events() if event.device_type.name == "CUDA"]
    events.sort(key=lambda event: event.time_range.start)
    times = defaultdict(list)
    for before, event in itertools.pairwise(events):
        idle = event.time_range.start - before.time_range.end
        times[f"{event.name[:28]} after {before.name[:12]}"].append((event.device_time, idle))
    for name, runs in sorted(times.items(), key=lambda item: -sum(map(sum, item[1])))[:18]:
        busy, idle = map(statistics.median, zip(*runs, strict=True))
        print(f"    {len(runs) / steps:4.0f} x {busy:7.1f} us, idle {idle:4.1f} before  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--profile", action="store_true", help="list the kernels of a step")
    parser.add_argument("--pack-weights", choices=get_args(PackingName), default="auto")
    args = parser.parse_args()
    settings = Settings(model=args.folder, speculate=0, pack_weights=args.pack_weights)
    worker, capacity, _ = start_worker(Start(settings, args.folder, 2**30))
    for case in args.cases:
        step = steady_state(watch := Stopwatch(worker), capacity, case)
        device, host = [], []
        for _ in range(STEPS):
            watch.waited, start = 0, time.perf_counter()
            frame(update := step())
            host.append(time.perf_counter() - start - watch.waited)
            device.append(update.step[1] if update.step else 0)
        device_ms, host_us = statistics.median(device) * 1e3, statistics.median(host) * 1e6
        print(f"{case}: device {device_ms:.3f} ms, host {host_us:.0f} us", flush=True)
    for case in args.cases if args.profile else []:  # last, as the profiler slows later launches
        print(case)
        print_kernels(steady_state(worker, capacity, case))


if __name__ == "__main__":
    main()
