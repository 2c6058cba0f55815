"""What structured output, logprobs and adapters cost a server, as a share of its plain throughput.

python -m benchmarks.features --url http://127.0.0.1:8000 --clients 64

If the server lists adapters, the clients of one case share them out.
"""

import argparse
import asyncio
import itertools
import json
import random
import time
from typing import Any

import aiohttp
import uvloop

_PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "member", "guest"]},
    "about": {"type": "string", "maxLength": 200},
}
_PEOPLE = {  # too long to finish, so that every case makes the same number of tokens
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": _PERSON,
        "required": list(_PERSON),
        "additionalProperties": False,
    },
}
CASES: dict[str, dict[str, Any]] = {
    "plain": {"ignore_eos": True},
    "JSON schema": {"structured_outputs": {"json": _PEOPLE}},
    "logprobs 5": {"ignore_eos": True, "logprobs": 5},
}


async def rate(http: aiohttp.ClientSession, variants: list[dict[str, Any]], clients: int) -> float:
    """Clients take the variants in turn."""
    lengths = random.Random(0)

    async def client(sizes: list[int], fields: dict[str, Any]) -> int:
        tokens = 0
        for size in sizes:
            body = fields | {
                "prompt": random.choices(range(300, 9999), k=size),
                "max_tokens": size,
                "stream": True,
                "stream_options": {"include_usage": True},
            }
            async with http.post("/v1/completions", json=body, raise_for_status=True) as reply:
                last = (await reply.read()).rsplit(b"data: ", 2)[1]
            tokens += json.loads(last)["usage"]["completion_tokens"]
        return tokens

    work = [[lengths.randint(100, 300) for _ in range(2)] for _ in range(clients)]
    start = time.perf_counter()
    tokens = await asyncio.gather(*map(client, work, itertools.cycle(variants)))
    return sum(tokens) / (time.perf_counter() - start)


async def compare(url: str, clients: int) -> None:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        cases = {name: [fields] for name, fields in CASES.items()}
        await rate(http, cases["JSON schema"], 1)  # starts what compiles grammars
        async with http.get("/v1/models", raise_for_status=True) as reply:
            models = (await reply.json())["data"]
        if adapted := [CASES["plain"] | {"model": m["id"]} for m in models if m.get("parent")]:
            cases[f"{len(adapted)} adapters"] = adapted
            await rate(http, adapted, len(adapted))  # brings them to the device
        rates = {name: await rate(http, variants, clients) for name, variants in cases.items()}
    for name, value in rates.items():
        print(f"{name}: {value:.0f} tokens/s, {value / rates['plain']:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--clients", type=int, default=64)
    args = parser.parse_args()
    uvloop.run(compare(args.url, args.clients))


if __name__ == "__main__":
    main()
