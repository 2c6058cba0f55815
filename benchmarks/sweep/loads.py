"""Times one server under loads of several sizes, and prints a row for each."""

import asyncio
import itertools
import re
from statistics import fmean, median
from typing import NamedTuple, Self

import aiohttp

from benchmarks.features import list_adapters, open_http
from benchmarks.sweep.bounds import Bound
from redshard_server.bench.client import Client
from redshard_server.bench.load import Load
from redshard_server.bench.prompts import Prompts, Ruler

HEADING = (
    f"{'case':18} {'load':>12} {'first ms':>9} {'ms/token':>9} {'tokens/s':>9} "
    f"{'device ms':>9} {'batch':>5} {'bound ms':>9} {'share':>5} {'client':>6}"
)
_WATCH_SECONDS = 0.03


class Size(NamedTuple):
    requests: int
    prompt: int
    output: int

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls(*map(int, re.split("[x+]", text)))

    def __str__(self) -> str:
        return f"{self.requests}x{self.prompt}+{self.output}"


class _Gauges(NamedTuple):
    running: float
    steps: float
    seconds: float

    @classmethod
    async def read(cls, http: aiohttp.ClientSession, kind: str) -> Self:
        """With the steps of one kind."""
        async with http.get("/metrics") as reply:
            text = await reply.text()
        timed = (f'step_seconds_{total}{{kind="{kind}"}}' for total in ("count", "sum"))
        lines = (text.partition(f"\nredshard_{name} ")[2] for name in ("requests_running", *timed))
        return cls(*(float(line.partition("\n")[0]) for line in lines))


class _Sampled(Load):
    """Greedy replies from random weights converge, and would all go to the same few experts."""

    def __init__(self, client: Client, models: list[str]) -> None:
        super().__init__(client, models[0])
        self._fields["temperature"] = 1
        self._models = itertools.cycle(models)

    def _body(self, prompt: str, output: int) -> bytes:
        self._fields["model"] = next(self._models)
        return super()._body(prompt, output)


async def time_loads(
    name: str, url: str, sizes: list[Size], bound: Bound | None, watch: bool
) -> None:
    """With `watch`, the share is of the device's time, which the server's metrics give."""
    async with open_http(url) as http, open_http() as session:
        client = Client(session, url)
        groups = {name: [(await client.find_model(None)).id]}
        if adapters := await list_adapters(http):
            groups[f"{name}, adapted"] = adapters
        for label, models in groups.items():
            load = _Sampled(client, models)
            prompts = Prompts(await Ruler.calibrate(load.count_tokens), ())
            for size in sizes:
                await load.round(prompts, len(models), size.prompt, 2)
                row = await _time(load, prompts, size, bound, http if watch else None)
                print(f"{label:18} {size!s:>12} {row}", flush=True)


async def _time(
    load: Load,
    prompts: Prompts,
    size: Size,
    bound: Bound | None,
    metrics: aiohttp.ClientSession | None,
) -> str:
    kind = "decode" if size.output > 1 else "prefill"
    samples = [await _Gauges.read(metrics, kind)] if metrics else []
    running = asyncio.create_task(load.round(prompts, *size))
    while metrics and not running.done():
        await asyncio.wait([running], timeout=_WATCH_SECONDS if size.output > 1 else None)
        samples.append(await _Gauges.read(metrics, kind))
    done = await running
    seconds = done.wall[1] - done.wall[0]
    first = median(reply.times[0] - reply.sent for reply in done.replies)
    streaming = median(reply.times[-1] - reply.times[0] for reply in done.replies)
    step = streaming / (size.output - 1) if size.output > 1 else None
    rate = sum(reply.output_tokens for reply in done.replies) / seconds
    if step is None:
        device = samples[-1].seconds - samples[0].seconds if samples else None
        batch = size.requests
        least = bound and bound.prompt(size.prompt) * batch
    else:
        device, batch = _fullest(samples) or (None, size.requests)
        least = bound and bound.decode(batch, size.prompt + size.output / 2)
    share = f"{least / (device or step or first):5.0%}" if least else " " * 5
    busy = (done.cpu[1] - done.cpu[0]) / seconds
    times = f"{_ms(first)} {_ms(step)} {rate:9.0f} {_ms(device)}"
    return f"{times} {batch:5.0f} {_ms(least)} {share} {busy:6.0%}"


def _fullest(samples: list[_Gauges]) -> tuple[float, float] | None:
    """The mean decode step and batch, over the time in which the batch was nearly at its most."""
    most = max((sample.running for sample in samples), default=0)
    full = [sample for sample in samples if sample.running > 0.9 * most]
    if not full or not (steps := full[-1].steps - full[0].steps):
        return None
    return (full[-1].seconds - full[0].seconds) / steps, fmean(sample.running for sample in full)


def _ms(seconds: float | None) -> str:
    return f"{seconds * 1e3:9.3f}" if seconds else " " * 9
