"""Time the API process alone, in front of an engine that costs next to nothing.

    python -m benchmarks.streaming

The engine makes a token for each stream at a fixed pace. The CPU time is the API process's own,
read from /proc, so it holds on a busy machine where the wall-clock figures do not.
"""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.features import CHAT, COMPLETIONS, MESSAGES, RESPONSES, TGI, body_for, tokens_in
from tests.api.harness import Server
from tests.text.checkpoints import SMOLLM, copy_tokenizer

WORDS = " one two three four five six seven eight"
CONTEXT = 1 << 17
CASES = [
    (COMPLETIONS, {}),
    (CHAT, {}),
    (RESPONSES, {}),
    (MESSAGES, {}),
    (TGI, {}),
    (CHAT, {"tools": [{"type": "function", "function": {"name": "f"}}]}),
    (RESPONSES, {"tools": [{"type": "function", "name": "f"}]}),
    (MESSAGES, {"tools": [{"name": "f", "input_schema": {}}]}),
    (COMPLETIONS, {"stop": ["\n\n", "nine", "</answer>"]}),
    (COMPLETIONS, {"logprobs": 0}),
    (CHAT, {"logprobs": True}),
    (COMPLETIONS, {"logprobs": 5}),
    (CHAT, {"logprobs": True, "top_logprobs": 5}),
]


class Stream(asyncio.Protocol):
    """A client that only counts, so that it leaves the cores to the server."""

    def __init__(self, request: bytes) -> None:
        self.request = request
        self.done = asyncio.get_running_loop().create_future()
        self.pieces: list[bytes] = []
        self.first_event: float | None = None

    def connection_made(self, transport) -> None:
        self.sent = time.perf_counter()
        transport.write(self.request)

    def data_received(self, data: bytes) -> None:
        self.pieces.append(data)
        if self.first_event is None and b"data: {" in data:
            self.first_event = time.perf_counter() - self.sent

    def connection_lost(self, error) -> None:
        self.done.set_result(None)


async def ask(server: Server, route: str, prompt: str, tokens: int, **fields) -> Stream:
    body = json.dumps(body_for(route, prompt, tokens, fields))
    request = (
        f"POST {route} HTTP/1.1\r\nhost: bench\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n{body}"
    )
    loop = asyncio.get_running_loop()
    _, stream = await loop.create_connection(
        lambda: Stream(request.encode()), "127.0.0.1", server.port
    )
    await stream.done
    if tokens_in(b"".join(stream.pieces[-3:])) != tokens:
        raise RuntimeError(f"the reply is incomplete: {stream.pieces[-1]!r}")
    return stream


def cpu_seconds(server: Server) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def run_once(server: Server, args: argparse.Namespace, route: str, fields: dict) -> dict:
    start, cpu = time.perf_counter(), cpu_seconds(server)
    streams = await asyncio.gather(
        *(ask(server, route, WORDS * 32, args.tokens, **fields) for _ in range(args.streams))
    )
    tokens = args.streams * args.tokens
    return {
        "tokens_per_s": tokens / (time.perf_counter() - start),
        "cpu_us_per_token": (cpu_seconds(server) - cpu) / tokens * 1e6,
        "tokens_per_write": tokens / sum(b"".join(s.pieces).count(b"\n\n\r\n") for s in streams),
    }


async def throughput(server: Server, args: argparse.Namespace) -> None:
    """The cases take short turns, so that a change in the machine's load reaches all of them."""
    rounds = [[await run_once(server, args, *case) for case in CASES] for _ in range(args.rounds)]
    means = [
        {name: statistics.fmean(result[name] for result in results) for name in results[0]}
        for results in zip(*rounds, strict=True)
    ]
    for (route, fields), mean in zip(CASES, means, strict=True):
        mean["cpu_over_plain"] = mean["cpu_us_per_token"] / means[0]["cpu_us_per_token"]
        print(json.dumps({"route": route, **fields} | {k: round(v, 2) for k, v in mean.items()}))


async def first_token(server: Server, prompt_tokens: int, repeats: int) -> dict:
    prompt = WORDS * (prompt_tokens // len(WORDS.split()))
    streams = [await ask(server, COMPLETIONS, prompt, 1) for _ in range(repeats)]
    median = statistics.median(stream.first_event for stream in streams)
    return {"prompt_tokens": prompt_tokens, "first_token_ms": round(median * 1e3, 2)}


async def measure(server: Server, args: argparse.Namespace) -> None:
    for prompt_tokens, repeats in ((128, 200), (8192, 20), (65536, 9)):
        print(json.dumps(await first_token(server, prompt_tokens, repeats)), flush=True)
    await throughput(server, args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--rounds", type=int, default=20, help="runs of each case")
    parser.add_argument("--rate", type=float, default=20_000, help="tokens a second on offer")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = copy_tokenizer(SMOLLM, Path(temporary))
        pace = args.streams / args.rate
        with Server(folder, max_model_len=CONTEXT, step_seconds=pace, journal=False) as server:
            uvloop.run(measure(server, args))


if __name__ == "__main__":
    main()
