"""From a dialect's request to the engine's: defaults are filled in, and limits enforced."""

import itertools
import random
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from redshard_router.api.types import ApiError, GenerationRequest
from redshard_router.messages import Adapter, Ready, Request, Sampling
from redshard_router.text.defaults import GenerationDefaults

MAX_N = 128
MAX_CHOICES = 1024
MAX_REPEATED_CHARACTERS = 1 << 26
"""Of text that each choice has a copy of, summed over the choices."""

# Odd, and far from small numbers, so that the choices of seeds 1, 2 and 3 share no seed.
SEED_STRIDE = 0x9E3779B97F4A7C15

Value = TypeVar("Value")


class RequestBuilder:
    def __init__(self, defaults: GenerationDefaults, eos: Iterable[int], limits: Ready) -> None:
        self.eos = frozenset(token for token in eos if token < limits.vocab_size)
        self._defaults = defaults
        self._limits = limits
        self._ids = itertools.count()

    def check(self, asked: GenerationRequest) -> None:
        """Make the refusals that need no work on the prompts."""
        if (choices := asked.n * len(asked.prompts)) > MAX_CHOICES:
            raise ApiError(400, f"a request has at most {MAX_CHOICES} choices, not {choices}", "n")
        check_ids(asked.logit_bias, self._limits, "logit_bias")
        check_ids(asked.stop_token_ids, self._limits, "stop_token_ids")

    def check_constrained(self, asked: GenerationRequest, cause: str) -> None:
        """Make the refusals that follow from a grammar. `cause` is the field that asks for it."""
        if asked.ignore_eos or asked.min_tokens:
            field = "ignore_eos" if asked.ignore_eos else "min_tokens"
            raise ApiError(400, f"it cannot be combined with {cause}", field)
        if not self.eos:
            raise ApiError(400, "this model has no EOS token to end it", cause)

    def build(
        self,
        asked: GenerationRequest,
        prompts: Sequence[list[int]],
        grammar: str | None,
        adapter: Adapter | None,
    ) -> list[Request]:
        """One for each choice. The first has the seed that was asked for."""
        check_repeated(grammar or "", asked.n * len(prompts), asked.grammar_field)
        sampling = self._sampling(asked)
        stop_tokens = frozenset(asked.stop_token_ids).union(() if asked.ignore_eos else self.eos)
        return [
            Request(
                id=next(self._ids),
                prompt=prompt,
                max_tokens=max(1, self._max_tokens(asked, len(prompt))),
                sampling=replace(sampling, seed=(sampling.seed + index * SEED_STRIDE) % 2**64),
                stop_tokens=stop_tokens,
                min_tokens=asked.min_tokens,
                grammar=grammar,
                logprobs=asked.logprobs,
                prompt_logprobs=asked.prompt_logprobs,
                cache_salt=asked.cache_salt,
                priority=asked.priority,
                adapter=adapter,
            )
            for index, prompt in enumerate(p for p in prompts for _ in range(asked.n))
        ]

    def _max_tokens(self, asked: GenerationRequest, prompt_tokens: int) -> int:
        room = self._limits.max_model_len - prompt_tokens
        default = min(room, asked.default_max_tokens or self._defaults.max_new_tokens or room)
        limit = _given(asked.max_tokens, default)
        if limit > room:
            raise ApiError(
                400,
                f"this model's maximum context length is {self._limits.max_model_len} tokens, "
                f"and the request needs {prompt_tokens + limit}: "
                f"{prompt_tokens} for the prompt and {limit} for the reply",
                "max_tokens",
            )
        if asked.min_tokens > limit:
            raise ApiError(400, f"it is over the reply's limit of {limit} tokens", "min_tokens")
        return limit

    def _sampling(self, asked: GenerationRequest) -> Sampling:
        defaults = self._defaults
        top_k = _given(asked.top_k, defaults.top_k)
        return Sampling(
            temperature=_given(asked.temperature, defaults.temperature),
            top_k=top_k if 0 < top_k < self._limits.vocab_size else 0,
            top_p=_given(asked.top_p, defaults.top_p),
            min_p=_given(asked.min_p, defaults.min_p),
            repetition_penalty=_given(asked.repetition_penalty, defaults.repetition_penalty),
            presence_penalty=_given(asked.presence_penalty, 0.0),
            frequency_penalty=_given(asked.frequency_penalty, 0.0),
            seed=_given(asked.seed, random.getrandbits(64)),
            logit_bias=asked.logit_bias,
        )


def check_ids(ids: Iterable[int], limits: Ready, field: str) -> None:
    if max(ids, default=0) >= limits.vocab_size:
        raise ApiError(400, f"the model's token ids go from 0 to {limits.vocab_size - 1}", field)


def check_repeated(text: str, choices: int, field: str) -> None:
    if len(text) * choices > MAX_REPEATED_CHARACTERS:
        why = f"it is too long to repeat for {choices} choices; split the request"
        raise ApiError(400, why, field)


def _given(value: Value | None, default: Value) -> Value:
    return default if value is None else value
