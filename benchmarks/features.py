"""What request features, dialects and adapters cost a server, as a share of its plain throughput.

python -m benchmarks.features --url http://127.0.0.1:8000 --clients 64 [--all]

If the server lists adapters, the clients of one case share them out.
"""

import argparse
import asyncio
import itertools
import random
import re
import time
from typing import Any

import aiohttp
import uvloop

from redshard_server.bench.prompts import Ruler

COMPLETIONS, CHAT, TGI = "/v1/completions", "/v1/chat/completions", "/generate_stream"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
Fields = dict[str, Any]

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
_TOOL = {"name": "enrol", "parameters": {"type": "object", "properties": {"people": _PEOPLE}}}
_TOOL["parameters"] |= {"required": ["people"], "additionalProperties": False}
_TOOLS = {"tools": [{"type": "function", "function": _TOOL}]}
_FORCED = {"ignore_eos": False}
CASES: dict[str, tuple[str, Fields]] = {
    "plain": (COMPLETIONS, {}),
    "JSON schema": (COMPLETIONS, _FORCED | {"structured_outputs": {"json": _PEOPLE}}),
    "logprobs 5": (COMPLETIONS, {"logprobs": 5}),
    "logprobs 20": (CHAT, {"logprobs": True, "top_logprobs": 20}),
    "prompt logprobs": (COMPLETIONS, {"echo": True, "logprobs": 1}),
    "n 3": (COMPLETIONS, {"n": 3}),
    "top-p": (COMPLETIONS, {"top_p": 0.9}),
    "top-k, min-p": (COMPLETIONS, {"top_k": 20, "min_p": 0.05}),
    "penalties, bias": (
        COMPLETIONS,
        {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "logit_bias": {"300": -5}},
    ),
    "stop strings": (COMPLETIONS, {"stop": ["</answer>", "Observation:", "\n\n\n"]}),
    "regex": (COMPLETIONS, _FORCED | {"structured_outputs": {"regex": "[a-z ,.]{3000}"}}),
    "regex of words": (
        COMPLETIONS,
        _FORCED | {"structured_outputs": {"regex": "( [a-z]{1,4}){400}"}},
    ),
    "tools offered": (CHAT, _TOOLS),
    "tool required": (CHAT, _FORCED | _TOOLS | {"tool_choice": "required"}),
    "chat": (CHAT, {}),
    "Responses": (RESPONSES, {}),
    "Messages": (MESSAGES, {}),
    "TGI": (TGI, {}),
}
_COUNT = re.compile(rb'"(?:completion|output|generated)_tokens":(\d+)')


def open_http(url: str | None = None) -> aiohttp.ClientSession:
    """A connection for each request, so that none is reused just as the server closes it."""
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Content-Type": "application/json"},
    )


def body_for(route: str, prompt: str, tokens: int, fields: Fields) -> Fields:
    if route == TGI:
        return {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "details": True}}
    said = {COMPLETIONS: {"prompt": prompt}, RESPONSES: {"input": prompt}}.get(
        route, {"messages": [{"role": "user", "content": prompt}]}
    )
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return said | streamed | {"max_tokens": tokens, "ignore_eos": True} | fields


def tokens_in(stream: bytes) -> int:
    """By the usage at its end, in any dialect."""
    return int(_COUNT.findall(stream, max(0, len(stream) - 8192))[-1])


async def list_adapters(http: aiohttp.ClientSession) -> list[str]:
    async with http.get("/v1/models", raise_for_status=True) as reply:
        return [model["id"] for model in (await reply.json())["data"] if model.get("parent")]


async def rate(
    http: aiohttp.ClientSession, route: str, variants: list[Fields], clients: int, most: int = 300
) -> float:
    """Clients take the variants in turn. One that asks for several choices counts as several."""
    lengths, ruler = random.Random(0), Ruler(fixed=0, per_word=1)

    async def client(sizes: list[int], fields: Fields) -> int:
        tokens = 0
        for size in sizes:
            body = body_for(route, ruler.text(size), size, fields)
            async with http.post(route, json=body, raise_for_status=True) as reply:
                tokens += tokens_in(await reply.read())
        return tokens

    clients = -(-clients // variants[0].get("n", 1))
    work = [[lengths.randint(most // 3, most) for _ in range(2)] for _ in range(clients)]
    start = time.perf_counter()
    tokens = await asyncio.gather(*map(client, work, itertools.cycle(variants)))
    return sum(tokens) / (time.perf_counter() - start)


async def compare(url: str, clients: int, names: list[str]) -> None:
    """The others are compared with the first."""
    async with open_http(url) as http:
        cases = {name: (CASES[name][0], [CASES[name][1]]) for name in names}
        if adapted := [{"model": name} for name in await list_adapters(http)]:
            cases[f"{len(adapted)} adapters"] = COMPLETIONS, adapted
        plain = None
        for name, (route, variants) in cases.items():
            await rate(http, route, variants, len(variants), most=6)  # grammars and adapters load
            value = await rate(http, route, variants, clients)
            plain = plain or value
            print(f"{name}: {value:.0f} tokens/s, {value / plain:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--all", action="store_true", help="not only a schema and logprobs")
    args = parser.parse_args()
    uvloop.run(compare(args.url, args.clients, list(CASES)[: None if args.all else 3]))


if __name__ == "__main__":
    main()
