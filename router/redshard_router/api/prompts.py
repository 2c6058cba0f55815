"""The one way from any kind of prompt to token ids that fit the model."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from redshard_router.api.chats import ChatRenderer
from redshard_router.api.requests import check_ids
from redshard_router.api.types import ApiError, Chat, GenerationRequest, Prompt, Text, Truncation
from redshard_router.messages import Ready
from redshard_router.text.tokenizer import Tokenizer

THREADS = min(8, os.cpu_count() or 1)
MAX_PROMPT_LOAD = 1 << 22
"""Of one request: each choice's prompt tokens, and each alternative scored beside them."""

# A prompt up to this size takes well under a millisecond, and a thread would only add to that.
_INLINE_CHARACTERS = 2048
_CHARACTERS_PER_TEXT = 32

Result = TypeVar("Result")


class PromptBuilder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        chats: ChatRenderer,
        limits: Ready,
        max_tokens: int | None = None,
    ) -> None:
        self.max_tokens = min(max_tokens or limits.max_model_len, limits.max_model_len - 1)
        self._tokenizer = tokenizer
        self._chats = chats
        self._limits = limits
        self._threads = ThreadPoolExecutor(THREADS, "tokenizer")

    async def build(self, asked: GenerationRequest) -> tuple[list[list[int]], str]:
        """Ids that the model knows, with room in the context for one more, and any chat's text."""
        return await self.run(asked.prompts, lambda: self._build(asked))

    async def run(self, prompts: Sequence[Prompt], work: Callable[[], Result]) -> Result:
        """Do some work on these prompts, off the event loop unless they are small."""
        if sum(map(_size, prompts)) < _INLINE_CHARACTERS:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def encode(self, prompt: Prompt) -> list[int]:
        """Ids that the model knows, which may be more than the context holds. This blocks."""
        return self._encode(self._rendered(prompt), _field(prompt), None)

    def _encode(
        self, prompt: Text | list[int], field: str, truncation: Truncation | None
    ) -> list[int]:
        if isinstance(prompt, Text):
            self.check_text(prompt.text, field, any_length=truncation is not None)
            # Text far beyond the tokens that are kept need not be read.
            text = _cut(prompt.text, truncation, 2 * self._tokenizer.longest_token)
            prompt = self._tokenizer.encode(text, add_special_tokens=prompt.add_special_tokens)
        ids = _cut(prompt, truncation, 1)
        check_ids(ids, self._limits, field)
        return ids

    def check_text(self, text: str, field: str, *, any_length: bool = False) -> None:
        longest = self._limits.max_model_len * self._tokenizer.longest_token
        if len(text) > longest and not any_length:
            least = len(text) // self._tokenizer.longest_token
            raise self._too_long(f"{len(text)} characters, or at least {least} tokens", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ApiError(400, "the text holds a lone surrogate", field) from error

    def _build(self, asked: GenerationRequest) -> tuple[list[list[int]], str]:
        prompts, load, truncation = [], 0, self._truncation(asked)
        for prompt in asked.prompts:
            rendered, field = self._rendered(prompt), _field(prompt)
            prompts.append(ids := self._encode(rendered, field, truncation))
            self._check_length(len(ids), field)
            load += len(ids) * asked.n * (1 + (asked.prompt_logprobs or 0))
            if load > max(MAX_PROMPT_LOAD, self._limits.max_model_len):
                raise ApiError(
                    400,
                    f"the choices have over {MAX_PROMPT_LOAD} prompt tokens between them, "
                    "counting each alternative that is scored; split the request",
                    field,
                )
        return prompts, rendered.text if isinstance(rendered, Text) else ""

    def _truncation(self, asked: GenerationRequest) -> Truncation | None:
        """With the number of tokens to keep."""
        if (truncation := asked.truncation) is None:
            return None
        context = self._limits.max_model_len
        room = context - (asked.max_tokens or asked.default_max_tokens or 1)
        # A limit that no prompt could leave room for is cut to fit, or refused, later.
        fitting = min(room, self.max_tokens) if room > 0 else self.max_tokens
        return Truncation(min(truncation.keep or fitting, context), truncation.drop)

    def _check_length(self, tokens: int, field: str) -> None:
        if not tokens:
            raise ApiError(400, "the prompt has no tokens", field)
        if tokens >= self._limits.max_model_len:
            raise self._too_long(f"{tokens} tokens", field)
        if tokens > self.max_tokens:
            why = f"a prompt has at most {self.max_tokens} tokens, and this one has {tokens}"
            raise ApiError(400, why, field)

    def _rendered(self, prompt: Prompt) -> Text | list[int]:
        if isinstance(prompt, Chat):
            return Text(self._chats.render(prompt), prompt.add_special_tokens)
        return prompt

    def _too_long(self, size: str, field: str) -> ApiError:
        # Clients look for one or the other of these two wordings, and then shorten the prompt.
        context = self._limits.max_model_len
        return ApiError(
            400,
            f"the prompt is too long: {size} > {context - 1} maximum, "
            f"since this model's maximum context length is {context} tokens, the reply included",
            field,
        )


Items = TypeVar("Items", str, list[int])


def _cut(items: Items, truncation: Truncation | None, per_token: int) -> Items:
    if truncation is None or truncation.keep is None:
        return items
    keep = truncation.keep * per_token
    return items[-keep:] if truncation.drop == "left" else items[:keep]


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def _size(prompt: Prompt) -> int:
    """In characters, roughly. What is costly to measure counts as large."""
    if not isinstance(prompt, Chat):
        return _CHARACTERS_PER_TEXT + len(prompt.text if isinstance(prompt, Text) else prompt)
    if prompt.tools or any(not isinstance(value, bool) for value in prompt.variables.values()):
        return _INLINE_CHARACTERS
    return sum(
        len(message["content"]) + _CHARACTERS_PER_TEXT
        if message.keys() == {"role", "content"}
        else _INLINE_CHARACTERS
        for message in prompt.messages
    )
