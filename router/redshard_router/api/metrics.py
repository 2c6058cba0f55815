"""The Prometheus metrics. Only the event loop touches them, so they are plain numbers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, get_args

from redshard_router.api.exposition import TOKENS, Family, Histogram, Kind, by, render
from redshard_router.api.peer_metrics import peer_families
from redshard_router.messages import FinishReason, StepKind, Update

Outcome = Literal[FinishReason, "rejected"]


class ReplicaMetrics:
    def __init__(self) -> None:
        self.ready = False
        self.kv_tokens = 0
        self.routed = 0
        self.latest = Update()


class Metrics:
    def __init__(self) -> None:
        self.queue = Histogram()
        self.first_token = Histogram()
        self.inter_token = Histogram()
        self.prefill = Histogram()
        self.decode = Histogram()
        self.inference = Histogram()
        self.per_token = Histogram()
        self.duration = Histogram()
        self.prompt_length = Histogram(TOKENS)
        self.reply_length = Histogram(TOKENS)
        self.reply_limit = Histogram(TOKENS)
        self.steps: dict[StepKind, Histogram] = {kind: Histogram() for kind in get_args(StepKind)}
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.generation_tokens = 0
        self.preemptions = self.drafted = self.accepted = 0
        self.read_bytes = 0
        self.restarts = 0
        self.adapters: Callable[[], Family] | None = None
        self._replicas: list[ReplicaMetrics] = []

    @property
    def kv_tokens(self) -> int:
        return sum(replica.kv_tokens for replica in self._replicas)

    def add_replica(self) -> ReplicaMetrics:
        self._replicas.append(replica := ReplicaMetrics())
        return replica

    def record(self, update: Update) -> None:
        """Count what an update says of its engine as a whole."""
        self.preemptions += update.preemptions
        self.drafted += update.drafted
        self.accepted += update.accepted
        if update.step is not None:
            kind, seconds = update.step
            self.steps[kind].observe(seconds)
            self.read_bytes += update.step_bytes

    def render(self, model_name: str, page_size: int) -> bytes:
        """Our own series, and then the same numbers under vLLM's and TGI's names."""
        own = {family.name: family for family in self._families()}
        ours = (family._replace(name=f"redshard_{name}") for name, family in own.items())
        peers = peer_families(own, model_name, page_size, self.kv_tokens // page_size)
        return render([*ours, *peers, *([self.adapters()] if self.adapters else [])])

    def _families(self) -> Iterator[Family]:
        replicas = self._replicas
        running = sum(r.latest.running for r in replicas)
        waiting = sum(r.latest.waiting for r in replicas)
        usage = sum(r.latest.kv_usage * r.kv_tokens for r in replicas) / (self.kv_tokens or 1)
        for name, meaning, level in (
            ("requests_running", "Requests in the batch.", running),
            ("requests_waiting", "Requests queued or preempted.", waiting),
            ("kv_cache_usage", "Share of the KV pool in use, 0 to 1.", usage),
            ("kv_cache_capacity_tokens", "Size of the KV pool.", self.kv_tokens),
        ):
            yield Family(name, "gauge", meaning, {(): level})

        loads = [r.latest.running + r.latest.waiting for r in replicas]
        yield _by_replica("ready", "gauge", "1 while it is up.", [r.ready for r in replicas])
        yield _by_replica("requests", "gauge", "Its requests, running or waiting.", loads)
        yield _by_replica("routed_total", "counter", "Sent to it.", [r.routed for r in replicas])

        for name, meaning, count in (
            ("prompt_tokens", "Prompt tokens of started requests.", self.prompt_tokens),
            ("prefix_cache_hit_tokens", "Prompt tokens found in the cache.", self.cached_tokens),
            ("generation_tokens", "Tokens generated for clients.", self.generation_tokens),
            ("preemptions", "Times that a request gave up its pages.", self.preemptions),
            ("draft_tokens", "Tokens that were guessed ahead.", self.drafted),
            ("draft_tokens_accepted", "Those guesses that were right.", self.accepted),
            ("decode_read_bytes", "Weights and KV read by decode steps.", self.read_bytes),
            ("engine_restarts", "Times that the engine died or stalled.", self.restarts),
        ):
            yield Family(f"{name}_total", "counter", meaning, {(): count})

        for name, meaning, histogram in (
            ("request_queue", "From reaching the engine to leaving its queue.", self.queue),
            ("time_to_first_token", "From arrival to the first token.", self.first_token),
            ("inter_token", "From one token of a request to the next.", self.inter_token),
            ("request_prefill", "From leaving the queue to the first token.", self.prefill),
            ("request_decode", "From the first token to the last.", self.decode),
            ("request_inference", "From leaving the queue to the last token.", self.inference),
            ("request_time_per_token", "A request's mean time between tokens.", self.per_token),
            ("request_duration", "From arrival to the last token.", self.duration),
        ):
            yield Family(f"{name}_seconds", "histogram", meaning, {(): histogram})

        for name, meaning, histogram in (
            ("request_prompt", "Length of a prompt.", self.prompt_length),
            ("request_generation", "Length of a reply.", self.reply_length),
            ("request_max", "The most that a reply was allowed.", self.reply_limit),
        ):
            yield Family(f"{name}_tokens", "histogram", meaning, {(): histogram})

        yield Family("requests_total", "counter", "Ended requests.", by("outcome", self.outcomes))
        yield Family("step_seconds", "histogram", "Device time of a step.", by("kind", self.steps))


def _by_replica(name: str, kind: Kind, meaning: str, values: Sequence[int]) -> Family:
    series = by("replica", {str(at): value for at, value in enumerate(values)})
    return Family(f"replica_{name}", kind, meaning, series)
