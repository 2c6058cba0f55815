"""Mixed requests with random aborts against a tiny model, and then overload.

python -m tests.soak --requests 100000
"""

import argparse
import asyncio
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from redshard_server.serve import ENGINE_MODULE
from tests.api.harness import RealServer, wait_for
from tests.models.common import VOCAB, random_model
from tests.text.checkpoints import write_sentencepiece

ROWS = 32
FLAGS = [f"--max-num-seqs={ROWS}", "--kv-cache-tokens=1536", f"--max-num-queued-reqs={ROWS}"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
EXTRAS = [
    *[{}] * 4,
    {"n": 3, "seed": 1},
    {"logprobs": 3, "echo": True},
    {"stop": ["e", "ab"], "min_tokens": 1},
    {"top_k": 5, "top_p": 0.5, "frequency_penalty": 1, "logit_bias": {"7": 3}},
    {"guided_regex": "[a-f]{3,9}", "priority": -1},
    {"guided_json": {"type": "array", "items": {"type": "boolean"}}},
    {"top_p": 7},
]


def mixed_request(rng):
    text = "the same beginning for many " * rng.randrange(3) + str(rng.random())
    tokens, stream = rng.randint(1, 16), rng.random() < 0.7
    chat = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
    plain = {"prompt": text, "max_tokens": tokens, "cache_salt": str(rng.randrange(50))}
    route, body = rng.choice(
        [
            *[("/v1/completions", plain | rng.choice(EXTRAS))] * 4,
            ("/v1/chat/completions", chat),
            ("/v1/messages", chat | {"model": "fake"}),
            ("/v1/responses", {"input": text, "max_output_tokens": 16}),
            ("/", {"inputs": text, "parameters": {"max_new_tokens": tokens, "details": True}}),
        ]
    )
    return route, body | {"stream": stream}


async def send(http, route, body, patience=None):
    try:
        async with asyncio.timeout(patience), http.post(route, json=body) as reply:
            failed = b'"error":{' in await reply.read() and reply.status == 200
    except TimeoutError:
        return "left"
    return "failed in the stream" if failed else reply.status


def megabytes(server):
    parent = psutil.Process(server.process.pid)
    return [process.memory_info().rss >> 20 for process in [parent, *parent.children()]]


async def soak(server, http, requests, parts):
    rng, outcomes = random.Random(0), Counter()

    async def client(turns):
        for _ in turns:
            patience = rng.random() / 5 if rng.random() < 0.15 else None
            outcomes[await send(http, *mixed_request(rng), patience)] += 1

    for _ in range(parts):
        turns = iter(range(requests // parts))
        await asyncio.gather(*(client(turns) for _ in range(ROWS)))
        print(dict(outcomes), "MiB by process:", megabytes(server), flush=True)
    assert outcomes.keys() <= {200, 400, 429, "left"}, outcomes
    wait_for(server.is_idle)
    assert "error" not in server.outcomes() and not server.metrics()["engine_restarts_total"]
    return outcomes


async def offer(server, http, requests, factor):
    """Each reply is followed by `factor` requests, which fixes the load however busy the cores are.

    Counts the statuses, and the CPU seconds of the API process and the engine.
    """
    parent, counts = psutil.Process(server.process.pid), Counter()
    engine = next(child for child in parent.children() if ENGINE_MODULE in child.cmdline())

    def cpu():
        return {"seconds": sum(parent.cpu_times()[:2] + engine.cpu_times()[:2])}

    async def request():
        body = {"prompt": random.choices(range(VOCAB), k=8), "max_tokens": 32, "ignore_eos": True}
        counts[status := await send(http, "/v1/completions", body)] += 1
        if status == 200 and counts[200] < requests:
            for _ in range(factor):
                tasks.create_task(request())

    counts.subtract(cpu())
    async with asyncio.TaskGroup() as tasks:
        for _ in range(ROWS * 3 // 2):
            tasks.create_task(request())
            await asyncio.sleep(0.001)
    counts.update(cpu())
    return counts


async def overload(server, http, requests, rounds=9):
    """Compares replies for each CPU second of the server, as if both processes shared one core.

    Other work on the machine changes that rate too, so the two loads take turns.
    """
    kept = []
    for _ in range(rounds):
        both = [await offer(server, http, requests // rounds, factor) for factor in (1, 3)]
        peak, loaded = (counts[200] / counts["seconds"] for counts in both)
        kept.append(loaded / peak)
        print(f"{peak:.0f} replies a second, then {loaded:.0f} with {both[1][429]} refusals")
    print(f"{statistics.median(kept):.1%} kept, in rounds from {min(kept):.0%} to {max(kept):.0%}")


async def run(folder, requests, parts=10, overload_requests=0):
    random_model("llama").save_pretrained(write_sentencepiece(folder, chat_template=TEMPLATE))
    with RealServer(folder, folder, *FLAGS, env={"OMP_NUM_THREADS": "1"}) as server:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(server.url, connector=connector) as http:
            outcomes = await soak(server, http, requests, parts)
            if overload_requests:
                await overload(server, http, overload_requests)
    assert "Traceback" not in server.log, server.log
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--overload-requests", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(run(Path(temporary), args.requests, overload_requests=args.overload_requests))
