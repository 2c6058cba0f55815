"""Scores in the three shapes that OpenAI's and vLLM's clients read."""

from collections.abc import Callable, Sequence
from functools import cache

from msgspec import Raw, Struct

from redshard_router.api.dialect import Json, encode
from redshard_router.api.types import ScoredToken
from redshard_router.messages import Score
from redshard_router.text.tokenizer import Tokenizer


class CompletionLogprobs(Struct, gc=False):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class _Alternative(Struct, gc=False):
    token: str
    bytes: Raw
    logprob: float


class _ChatToken(_Alternative, gc=False):
    top_logprobs: list[_Alternative]


class LogprobWriter:
    """Keeps what it has worked out for each token, so one serves every request."""

    def __init__(self, tokenizer: Tokenizer, label: Callable[[int], str]) -> None:
        self.tokenizer = tokenizer
        self._label = cache(label)
        self._bytes = cache(lambda token: Raw(encode(list(tokenizer.all_token_bytes[token]))))

    def completion(
        self, tokens: Sequence[ScoredToken], offset: int
    ) -> tuple[CompletionLogprobs, int]:
        """Also returns the offset in the text at which these tokens end."""
        label = self._label
        names: list[str] = []
        logprobs: list[float | None] = []
        tops: list[dict[str, float] | None] = []
        offsets: list[int] = []
        for token in tokens:
            name, score, top = label(token.id), token.score, {}
            # Where two tokens read the same, the likelier keeps the entry.
            for at, other in enumerate(score.top_ids):
                if (key := label(other)) not in top:
                    top[key] = score.top_logprobs[at]
            if name not in top:
                top[name] = score.logprob
            names.append(name)
            logprobs.append(score.logprob)
            tops.append(top)
            offsets.append(offset)
            offset += len(token.text)
        return CompletionLogprobs(names, logprobs, tops, offsets), offset

    def chat(self, tokens: Sequence[ScoredToken]) -> Json:
        label, data, content = self._label, self._bytes, []
        for token in tokens:
            score, top = token.score, []
            if ids := score.top_ids:
                top = [*map(_Alternative, map(label, ids), map(data, ids), score.top_logprobs)]
            content.append(_ChatToken(label(token.id), data(token.id), score.logprob, top))
        return {"content": content, "refusal": None}

    def prompt(
        self, prompt: Sequence[int], scores: Sequence[Score], count: int
    ) -> list[dict[int, Json] | None]:
        """vLLM's `prompt_logprobs`: each token, and then the `count` likeliest in its place."""

        def entry(token: int, logprob: float, rank: int) -> Json:
            return {"logprob": logprob, "rank": rank, "decoded_token": self._label(token)}

        result: list[dict[int, Json] | None] = [None]
        for token, score in zip(prompt[1:], scores, strict=True):
            place = {token: entry(token, score.logprob, score.rank)}
            for at, other in enumerate(score.top_ids[:count]):
                place.setdefault(other, entry(other, score.top_logprobs[at], at + 1))
            result.append(place)
        return result
