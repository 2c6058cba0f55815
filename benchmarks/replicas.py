"""The prefix hit rate of replicas against one engine's, on conversations of several turns.

python -m benchmarks.replicas
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from tests.api.harness import RealServer, Server
from tests.text.checkpoints import write_sentencepiece

TURNS, QUESTION, ANSWER = 6, 48, 24


async def converse(server: Server, clients: int, system: int, each: int = 3) -> tuple[float, float]:
    """The hit rate, and the busiest replica's share of the requests.

    Every client holds `each` conversations in turn, which all begin with `system` equal tokens.
    """
    salt = f"{clients} {system}"
    opening = random.Random(0).choices(range(200), k=system)

    async def client(http: aiohttp.ClientSession, rng: random.Random) -> None:
        for _ in range(each):
            history = opening.copy()
            for _ in range(TURNS):
                history += rng.choices(range(200), k=QUESTION)
                body = {"prompt": history, "max_tokens": ANSWER, "cache_salt": salt}
                body |= {"ignore_eos": True, "return_token_ids": True}
                asked = time.monotonic()
                async with http.post("/v1/completions", json=body) as reply:
                    history += (await reply.json())["choices"][0]["token_ids"]
                # On average a user thinks for as long as a reply takes, so the load is uneven.
                await asyncio.sleep(rng.expovariate(1) * (time.monotonic() - asked))

    change = Counter[str]()
    change.subtract(server.metrics())
    async with aiohttp.ClientSession(server.url, raise_for_status=True) as http:
        await asyncio.gather(*(client(http, random.Random(1 + at)) for at in range(clients)))
    change.update(server.metrics())
    given = [count for name, count in change.items() if name.startswith("replica_routed_total")]
    hit_rate = change["prefix_cache_hit_tokens_total"] / change["prompt_tokens_total"]
    return hit_rate, max(given) / sum(given)


def main() -> None:
    from tests.models.common import random_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    cases = [(clients, system) for clients in (4, 16, 64) for system in (0, 512)]
    results = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = write_sentencepiece(Path(temporary))
        random_model("llama", max_position_embeddings=1024).save_pretrained(folder)
        for count in (1, parser.parse_args().replicas):
            with RealServer(folder, folder, f"-dp={count}", "--kv-cache-tokens=64K") as server:
                results.append([asyncio.run(converse(server, *case)) for case in cases])
    print("clients  system prompt  hit rate of one  of replicas  kept  busiest replica's requests")
    for (clients, system), (one, _), (many, share) in zip(cases, *results, strict=True):
        print(f"{clients:7}{system:15}{one:17.1%}{many:13.1%}{many / one:6.0%}{share:8.0%}")


if __name__ == "__main__":
    main()
