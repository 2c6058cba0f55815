"""Times each family, weight format and request feature through HTTP, at sizes nobody tuned for.

    python -m benchmarks.sweep [CASE ...]
    python -m benchmarks.sweep --url http://127.0.0.1:8000 --config FOLDER

Servers start in groups, and are timed one at a time. A load is REQUESTSxPROMPT+OUTPUT.
"""

import argparse
import asyncio
import gc
import json
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks import features
from benchmarks.sweep.bounds import Bound, Device
from benchmarks.sweep.cases import CASES, TINY, Case
from benchmarks.sweep.loads import HEADING, Size, time_loads
from benchmarks.sweep.servers import Server

_LOADS = ["1x129+600", "3x333+600", "37x1009+300", "500x19+237", "1x3001+1"]
_FEATURE_CLIENTS = 37
_CASE_SECONDS = 4
"""About what timing a server takes. Starts are given up in time to leave that for each."""


async def time_server(server: Server, args: argparse.Namespace) -> None:
    bound = Bound(server.case, Device(args.bandwidth * 1e9, args.tflops * 1e12))
    await time_loads(server.name, server.url, args.loads, bound, watch=True)
    if server.case.features:
        await features.compare(
            server.url, 1 if args.tiny else _FEATURE_CLIENTS, list(features.CASES)
        )


async def time_group(servers: list[Server], args: argparse.Namespace, deadline: float) -> None:
    rows = max(size.requests for size in args.loads)
    pool = max(size.requests * (size.prompt + size.output + 8) for size in args.loads)
    flags = ["--speculate=0", f"--max-num-seqs={rows}", f"--kv-cache-tokens={max(pool, 16384)}"]
    flags.append("--pack-weights=off")  # the bound counts 16 bits
    began = time.monotonic()
    patience = deadline - began - _CASE_SECONDS * len(servers) / 2
    starts = (asyncio.wait_for(server.start(flags), patience) for server in servers)
    errors = await asyncio.gather(*starts, return_exceptions=True)
    for server, error in zip(servers, errors, strict=True):
        if error:
            server.report(error)
            server.stop()
    print(f"{errors.count(None)} started in {time.monotonic() - began:.0f} s", flush=True)
    for server, error in zip(servers, errors, strict=True):
        if not error and (left := deadline - time.monotonic()) > 0:
            try:
                await asyncio.wait_for(time_server(server, args), left)
            except Exception as failure:  # the other servers' figures are still worth having
                server.report(failure)


async def sweep(args: argparse.Namespace) -> None:
    deadline, names = time.monotonic() + args.seconds, args.cases or list(CASES)
    cases = {
        n: replace(CASES[n], config=CASES[n].config | (TINY if args.tiny else {})) for n in names
    }
    with tempfile.TemporaryDirectory() as root:
        while names and deadline - time.monotonic() > _CASE_SECONDS * args.together:
            group, names = names[: args.together], names[args.together :]
            servers = [Server(name, cases[name], Path(root)) for name in group]
            try:
                await time_group(servers, args, deadline)
            finally:
                for server in servers:
                    server.stop()
    if names:
        print("No time was left for", *names)


async def time_running(args: argparse.Namespace) -> None:
    bound = None
    if args.config:
        case = Case(json.loads((args.config / "config.json").read_text()))
        bound = Bound(case, Device(args.bandwidth * 1e9, args.tflops * 1e12))
    await time_loads(args.url.partition("//")[2], args.url, args.loads, bound, watch=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--loads", nargs="+", type=Size.parse, default=[*map(Size.parse, _LOADS)])
    parser.add_argument("--url", help="time this OpenAI-style server, and start none")
    parser.add_argument("--config", type=Path, help="its 16-bit model's folder, for the bound")
    parser.add_argument("--together", type=int, default=8, help="servers on the device at once")
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this long")
    parser.add_argument("--bandwidth", type=float, default=3350, help="in GB/s; an H100's")
    parser.add_argument("--tflops", type=float, default=989, help="in 16 bits; an H100's")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, for a CPU")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"no such case: {min(unknown)}")
    gc.freeze()  # a full collection over torch's objects would stall the clients
    print(HEADING)
    uvloop.run(time_running(args) if args.url else sweep(args))


if __name__ == "__main__":
    main()
