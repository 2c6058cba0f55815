"""An engine process without a model: each request's output is its own prompt, over and over.

It reads fake_engine.json from the checkpoint's folder, and a request's seed can ask for a fault.
"""

import fcntl
import itertools
import json
import math
import os
import select
import socket
import sys
import time
from functools import cache
from pathlib import Path

import msgspec

from redshard_router.api.requests import SEED_STRIDE
from redshard_router.messages import (
    Abort,
    Failed,
    Finished,
    Ready,
    Request,
    Score,
    Start,
    Started,
    ToEngine,
    Update,
)
from redshard_router.wire import Unframer, frame

# Seeds. HANG, FAIL, CRASH and BREAK take effect after the first token.
STAY_QUEUED, STAY_IN_PREFILL, HANG, FAIL, CRASH, BREAK, PREEMPT, BURST, NOT_FINITE = range(
    9001, 9010
)
SCRIPTED = 9010
"""The output of the first two choices is the token ids in script.json."""
BURST_TOKENS = 1000
CACHED_TOKENS = 1
STEP_BYTES = 10**9


@cache
def score(token, count):
    """Each token is the second likeliest, among its neighbours in the vocabulary."""
    ids = [token + 1, token, *range(token + 2, token + count)][:count]
    logprobs = [-math.log(2 + token % 7 + rank) for rank in range(max(2, count))]
    return Score(logprobs[1], 2, ids, logprobs[:count])


class Options(msgspec.Struct):
    max_model_len: int = 256
    step_seconds: float = 0.0005
    refuse_to_start: str | None = None
    exit_at_start: bool = False
    never_ready: bool = False
    exit_in_step: bool = False
    journal: bool = True
    """Whether to append each message received to journal.jsonl."""
    cache: bool = False
    """Whether to report the pages that earlier requests began with, and not CACHED_TOKENS."""
    adaptable: dict[str, list[int]] = {}
    replicas: dict[str, dict] = {}
    """Other options, by the index of the replica."""


class FakeEngine:
    def __init__(self, channel, replica):
        self.channel = channel
        self.replica = replica
        self.cache = set()
        self.options = Options()
        self.journal = None
        self.waiting = {}
        self.running = {}
        self.update = Update()

    def run(self):
        unframer, due = Unframer(ToEngine), 0.0
        while True:
            patience = max(0.0, due - time.monotonic()) if self.running else None
            if select.select([self.channel], [], [], patience)[0]:
                if not (data := self.channel.recv(1 << 20)):
                    return
                for message in unframer.feed(data):
                    self.receive(message)
            if self.running and (now := time.monotonic()) >= due:
                due = max((due or now) + self.options.step_seconds, now)
                self.step()
            self.publish()
            if not self.running:
                due = 0.0

    def receive(self, message):
        match message:
            case Start():
                self.start(message)
            case Request() if message.sampling.seed == STAY_QUEUED:
                self.waiting[message.id] = message
            case Request():
                output = message.prompt
                if message.sampling.seed in (SCRIPTED, SCRIPTED + SEED_STRIDE):
                    output = json.loads((self.folder / "script.json").read_text())
                self.running[message.id] = (
                    message,
                    itertools.islice(
                        enumerate(itertools.cycle(output), 1), len(message.output), None
                    ),
                )
                cached = self.look_up(message) if self.options.cache else CACHED_TOKENS
                self.update.started.append(Started(message.id, time.monotonic(), cached))
                self.update.preemptions += message.sampling.seed == PREEMPT
                if message.prompt_logprobs is not None:
                    scores = [score(token, message.prompt_logprobs) for token in message.prompt[1:]]
                    self.update.prompt_scores += [
                        (message.id, scores[:1]),
                        (message.id, scores[1:]),
                    ]
            case Abort():
                self.finish(message.id, "abort")
        if self.journal:
            self.journal.write(msgspec.json.encode(message) + b"\n")

    def look_up(self, request):
        ends = range(16, len(request.prompt), 16)
        prefixes = {(request.cache_root, *request.prompt[:end]) for end in ends}
        cached = 16 * len(prefixes & self.cache)
        self.cache |= prefixes
        return cached

    def start(self, start):
        self.folder = folder = Path(start.folder)
        options = json.loads((folder / "fake_engine.json").read_text())
        self.options = Options(**options | options.get("replicas", {}).get(str(self.replica), {}))
        (pid := folder / f"engine{self.replica or ''}.pid").write_text(str(os.getpid()))
        fcntl.flock(os.open(pid, os.O_RDONLY), fcntl.LOCK_EX)
        if self.options.journal:
            self.journal = (folder / "journal.jsonl").open("ab", buffering=0)
        if self.options.exit_at_start:
            os._exit(1)
        if self.options.refuse_to_start:
            self.fail(self.options.refuse_to_start)
        if self.options.never_ready:
            return
        length = self.options.max_model_len
        ready = Ready(
            length, start.tokenizer_size, 4 * length, 16, adaptable=self.options.adaptable
        )
        self.channel.sendall(frame(ready))

    def step(self):
        if self.options.exit_in_step:
            os._exit(1)
        for request, output in list(self.running.values()):
            seed = request.sampling.seed
            if seed == STAY_IN_PREFILL:
                continue
            for count, token in itertools.islice(output, BURST_TOKENS if seed == BURST else 1):
                if count > 1 and seed in (HANG, FAIL, CRASH, BREAK):
                    self.misbehave(request)
                    break
                self.update.ids.append(request.id)
                self.update.tokens.append(token)
                if seed == NOT_FINITE:
                    self.update.scores.append(Score(math.nan, 1, [7, 8], [0.0, -math.inf]))
                elif request.logprobs is not None:
                    self.update.scores.append(score(token, request.logprobs))
                if token in request.stop_tokens or count == request.max_tokens:
                    self.finish(request.id, "stop" if token in request.stop_tokens else "length")
                    break
        self.update.step = "prefill" if self.update.started else "decode", 0.001
        self.update.step_bytes = 0 if self.update.started else STEP_BYTES

    def misbehave(self, request):
        if request.sampling.seed == FAIL:
            self.finish(request.id, "error", "the logits hold NaN")
        elif request.sampling.seed == BREAK:
            self.fail("the device fell off the bus")
        elif request.sampling.seed == CRASH:
            os._exit(1)

    def finish(self, request_id, reason, error=None):
        if self.running.pop(request_id, None) or self.waiting.pop(request_id, None):
            self.update.finished.append(Finished(request_id, reason, error))

    def fail(self, message):
        self.channel.sendall(frame(Failed(message)))
        sys.exit(1)

    def publish(self):
        update, self.update = self.update, Update()
        update.running, update.waiting = len(self.running), len(self.waiting)
        update.kv_usage = min(1.0, len(self.running) / 4)
        self.channel.sendall(frame(update))


if __name__ == "__main__":
    try:
        FakeEngine(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])).run()
    except ConnectionError:
        sys.exit(0)
