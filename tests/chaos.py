"""Kills and freezes workers at random moments under load, and compares every reply with the
one that an undisturbed server gave.

python -m tests.chaos --faults 100 [flags of the server, such as -tp=2]
"""

import argparse
import json
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from redshard_router.api.quarantine import PROGRESS_TOKENS
from redshard_server.parallel.processes import FOLLOWER_MODULE
from redshard_server.serve import ENGINE_MODULE
from tests.api.harness import RealServer, wait_for
from tests.models.common import VOCAB, random_model
from tests.text.checkpoints import write_sentencepiece

FLAGS = ["--dtype=fp32", "--max-num-batched-tokens=48", "--kv-cache-tokens=640"]
SEEDED = {"temperature": 1, "top_p": 0.9, "seed": 7, "ignore_eos": True}
KINDS = [
    {"ignore_eos": True},
    SEEDED | {"frequency_penalty": 1, "repetition_penalty": 1.3, "n": 2},
    SEEDED | {"echo": True, "logprobs": 1},
    {"guided_regex": "([a-c]{3}[0-9]-){20}", "temperature": 1, "seed": 1},
    {"guided_regex": "[ab]{400}", "stop": "abbabaa", "temperature": 2, "seed": 2},
]


def ask(server, body):
    """Each choice's tokens, text, scores and reason for finishing, and the usage."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    reply = server.http.post("/v1/completions", json=body, timeout=600)
    *chunks, last = (json.loads(e[6:]) for e in reply.text.split("\n\n") if e.startswith("data: {"))
    assert "usage" in last, reply.text[-300:]
    choices = [{"ids": [], "text": "", "scores": []} for _ in range(body.get("n", 1))]
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = choices[part["index"]]
        choice["ids"] += part["token_ids"]
        choice["text"] += part["text"]
        choice["scores"] += [s or 0 for s in (part["logprobs"] or {}).get("token_logprobs", [])]
        choice["reason"] = part["finish_reason"]
    return choices, last["usage"]["completion_tokens"]


def workers(server):
    """Of every replica, the followers and then the engine."""
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [p for name in (FOLLOWER_MODULE, ENGINE_MODULE) for p in family if name in p.cmdline()]


def all_ready(server):
    return all(up for name, up in server.metrics().items() if name.startswith("replica_ready"))


def disturb(server, turn, after_tokens):
    """Returns the seconds from the fault to readiness."""
    before, freeze = server.metrics(), turn % 3 == 2
    tokens = before["generation_tokens_total"] + after_tokens
    wait_for(lambda: server.metrics()["generation_tokens_total"] >= tokens, 300)
    victim, start = workers(server)[turn % len(workers(server))], time.monotonic()
    victim.suspend() if freeze else victim.kill()
    restarts = before["engine_restarts_total"]
    wait_for(lambda: server.metrics()["engine_restarts_total"] > restarts, 300)
    assert server.http.get("/health/live").status_code == 200
    wait_for(lambda: time.sleep(0.05) or all_ready(server), 300)
    assert not victim.is_running()
    return time.monotonic() - start


def run(folder, faults, *flags, seed=0, tokens=120, lengths=(9, 150)):
    rng, done = random.Random(seed), threading.Event()
    random_model("llama").save_pretrained(write_sentencepiece(folder))
    common = {"max_tokens": tokens, "temperature": 0, "return_token_ids": True}
    held_off = {"logit_bias": {"9": 100}, "stop_token_ids": [9], "min_tokens": tokens * 2 // 3}
    kinds = [*KINDS, SEEDED | held_off]
    bodies = [
        common | k | {"prompt": rng.choices(range(VOCAB), k=n)} for n in lengths for k in kinds
    ]
    # A request that is alone at its fourth death is held guilty, unless it has made progress.
    gaps = [PROGRESS_TOKENS + rng.randint(0, len(bodies) * tokens) for _ in range(faults)]
    with (
        RealServer(folder, folder, *FLAGS, "--engine-timeout=5", *flags) as server,
        ThreadPoolExecutor(len(bodies)) as threads,
    ):
        expected = [ask(server, body) for body in bodies]
        for choices, _ in expected:
            for choice in choices:
                choice["scores"] = pytest.approx(choice["scores"], abs=1e-3)

        def client(body, wanted):
            replies = 0
            while not done.is_set():
                assert ask(server, body) == wanted, body
                replies += 1
            return replies

        clients = threads.map(client, bodies, expected)
        try:
            seconds = [disturb(server, *pair) for pair in enumerate(gaps)]
        finally:
            done.set()
        replies = sum(clients)
        wait_for(server.is_idle)
        assert server.outcomes().keys() == {"stop", "length"}
        restarts = server.metrics()["engine_restarts_total"]
    return {"restarts": restarts, "replies": replies, "recovery_s": statistics.median(seconds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=120, help="the longest reply")
    parser.add_argument("--seed", type=int, default=0)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        print(run(Path(temporary), args.faults, *flags, seed=args.seed, tokens=args.tokens))
