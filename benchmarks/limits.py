"""How costs grow at ten times the usual size, and what the largest bodies cost others.

python -m benchmarks.limits

All times are CPU time, so a busy machine changes them little.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

from redshard_router.engine.grammars import Grammars
from redshard_router.engine.loop import StepLoop
from redshard_router.engine.plan import Capacity, StepPlan, StepResult
from redshard_router.engine.scheduler import Scheduler
from redshard_router.messages import Request
from redshard_router.text.detokenizer import Detokenizer
from redshard_router.text.replies import ReplyParser
from redshard_router.text.stops import StopMatcher
from redshard_router.text.tokenizer import Tokenizer
from tests.api.harness import MODEL, Server
from tests.engine.fake_worker import vocabulary
from tests.replies.families import FAMILIES
from tests.replies.measure import CASES, PROSE
from tests.text.checkpoints import SMOLLM, copy_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "a"}


Work = Callable[[], object]


class IdleWorker:
    def forward(self, plan: StepPlan) -> None:
        self.result = StepResult([1] * len(plan.sampled), 0.0)

    def sample(self, masks: object) -> SimpleNamespace:
        return SimpleNamespace(result=lambda result=self.result: result)


def scheduling(requests: int, prompt: int, reply: int, rows: int = 32) -> Work:
    pages = rows * (prompt + reply + 32) // 16
    capacity = Capacity(rows=rows, step_tokens=8192, free_tokens=256, pages=pages, page_size=16)
    scheduler = Scheduler(capacity, Grammars(vocabulary))
    loop, rng = StepLoop(scheduler, IdleWorker()), random.Random(0)
    queue = [Request(at, rng.choices(range(999), k=prompt), reply) for at in range(requests)]

    def work() -> None:
        for request in queue:
            scheduler.add(request)
        while not loop.idle:
            loop.step()

    return work


def feeding(reader: Detokenizer | StopMatcher | ReplyParser, pieces: list, count: int) -> Work:
    return partial(list, map(reader.feed, pieces * (count // len(pieces))))


def parsing(family: str, start: str, words: list[str], count: int) -> Work:
    parser = ReplyParser(FAMILIES[family].reply(prompt=""))
    parser.feed(start)
    feed = feeding(parser, words, count)
    return lambda: (feed(), parser.flush())


def near_misses(length: int) -> Work:
    """One stop string has a long tail held back, all through which the others begin and fail."""
    stops = ["a" * (length - 1) + "b", *(f"a{n}".ljust(length, "x") for n in range(63))]
    return feeding(StopMatcher(stops), ["aaaa"], length)


def growing(tokenizer: Tokenizer) -> dict[str, tuple[int, Callable[[int], Work]]]:
    """The usual size of each job, and a function that prepares it at any size."""
    encode = partial(tokenizer.encode, add_special_tokens=True)
    tokens, text = encode("".join(PROSE) + "नमस्ते 🦩"), "".join(PROSE)
    stops = [" the end", "\nUser:", "```", " over there"]
    return {
        "tokenising, characters": (40_000, lambda n: partial(encode, text * (n // len(text)))),
        "tokenising, one word": (40_000, lambda n: partial(encode, "ab" * (n // 2))),
        "detokenising": (
            4000,
            lambda n: feeding(Detokenizer(tokenizer.token_bytes, []), tokens, n),
        ),
        "stops, tokens": (4000, lambda n: feeding(StopMatcher(stops), PROSE, n)),
        "stops, strings": (
            6,
            lambda n: feeding(StopMatcher([f" t{i}" for i in range(n)]), PROSE, 4000),
        ),
        "stops, near misses": (100, near_misses),
        **{f"parsing, {name}": (4000, partial(parsing, *case)) for name, case in CASES.items()},
        "scheduling, queue": (200, lambda n: scheduling(n, 200, 20)),
        "scheduling, batch": (50, lambda n: scheduling(n, 200, 200, rows=n)),
        "scheduling, prompt": (10_000, lambda n: scheduling(8, n, 20, rows=8)),
        "scheduling, reply": (1000, lambda n: scheduling(8, 200, n, rows=8)),
    }


def milliseconds(work: Work) -> float:
    began = time.process_time()
    work()
    return (time.process_time() - began) * 1000


def print_growth(folder: Path) -> None:
    print(f"{'':38}{'usual':>6}{'ms':>9}{'at 10x':>9}{'ratio':>7}")
    for name, (size, prepare) in growing(Tokenizer(folder)).items():
        one, ten = (min(milliseconds(prepare(n)) for _ in range(3)) for n in (size, 10 * size))
        print(f"{name:38}{size:6}{one:9.2f}{ten:9.1f}{ten / one:7.1f}", flush=True)


def cases(size: int) -> dict[str, tuple[str, dict]]:
    """Each body is about `size` bytes."""
    parts = [{"role": "user", "content": [{"type": "text", "text": "a"}] * (size // 27)}]
    fields = {"properties": {f"{n:x}": {} for n in range(size // 12)}}
    tool = {"type": "function", "function": {"name": "f", "parameters": fields}}
    return {
        "text": (COMPLETIONS, {"prompt": "some words " * (size // 11)}),
        "one word": (COMPLETIONS, {"prompt": "a" * size}),
        "token ids": (COMPLETIONS, {"prompt": [7] * (size // 2)}),
        "wrong ids": (COMPLETIONS, {"prompt": [7, *[[]] * (size // 3)]}),
        "prompts": (COMPLETIONS, {"prompt": [[7]] * (size // 4)}),
        "stop strings": (COMPLETIONS, {"prompt": "a", "stop": ["b"] * (size // 4)}),
        "biases": (COMPLETIONS, {"prompt": "a", "logit_bias": dict.fromkeys(range(size // 12), 1)}),
        "ignored field": (COMPLETIONS, {"prompt": "a", "x": [{}] * (size // 3)}),
        "schema": (COMPLETIONS, {"prompt": "a", "guided_json": fields}),
        "messages": (CHAT, {"messages": [USER] * (size // 30)}),
        "parts": (CHAT, {"messages": parts}),
        "tool": (CHAT, {"messages": [USER], "tools": [tool]}),
        "Messages": ("/v1/messages", {"messages": parts, "model": MODEL}),
        "Responses": ("/v1/responses", {"input": [USER] * (size // 30), "max_output_tokens": 1}),
        "tokenize": ("/tokenize", {"prompt": "some words " * (size // 11)}),
        "TGI's tokenize": ("/tokenize", {"inputs": "some words " * (size // 11)}),
        "detokenize": ("/detokenize", {"tokens": [7] * (size // 2)}),
    }


def measure(server: Server, route: str, body: dict) -> str:
    """The API process's time in all, and the most that it spent while one probe waited."""
    process = psutil.Process(server.process.pid)

    def clock() -> float:
        return sum(process.cpu_times()[:2])

    content = json.dumps(body | {"max_tokens": 1}, separators=(",", ":")).encode()
    headers, start, pause = {"content-type": "application/json"}, clock(), 0.0
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(
            server.http.post, route, content=content, headers=headers, timeout=300
        )
        while not reply.done():
            asked = clock()
            server.http.get("/health", timeout=300)
            pause = max(pause, clock() - asked)
            time.sleep(0.002)
    return f"{reply.result().status_code} in {clock() - start:5.2f} s, pause {pause:4.2f} s"


def print_pauses(folder: Path) -> None:
    with Server(folder, max_model_len=1 << 17, journal=False) as server:
        sizes = cases(200_000), cases(2_000_000), cases(5_000_000), cases(16_000_000)
        print(f"{'':16}{'0.2 MB':33}{'2 MB':33}{'5 MB':33}16 MB")
        for name in sizes[0]:
            results = (measure(server, *bodies[name]) for bodies in sizes)
            print(f"{name:16}{'     '.join(results)}", flush=True)


def main() -> None:
    parts = {"growth": print_growth, "pauses": print_pauses}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as temporary:
        folder = copy_tokenizer(SMOLLM, Path(temporary))
        for name in [only] if only else parts:
            parts[name](folder)


if __name__ == "__main__":
    main()
