"""OpenAI's request bodies, and their translation to a `GenerationRequest`."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field, field_validator

from redshard_router.api import fields
from redshard_router.api.body import GenerationBody
from redshard_router.api.openai.conversation import Conversation
from redshard_router.api.requests import MAX_CHOICES
from redshard_router.api.types import ApiError, GenerationRequest, Prompt, Text

_COMPLETION_DEFAULT_TOKENS = 16


class StreamOptions(fields.Schema):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(GenerationBody):
    """The fields that completions and chat completions share."""

    n: fields.ChoiceCount | None = None
    stream_options: StreamOptions | None = None
    prompt_logprobs: fields.TopCount | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    def _choices(self, prompts: Sequence[Prompt], logprobs: int | None) -> GenerationRequest:
        scores = {"logprobs": logprobs, "prompt_logprobs": self.prompt_logprobs}
        return replace(self._translate(prompts), n=self.n or 1, **scores)


class CompletionBody(ChoicesBody):
    prompt: str | fields.TokenIds | Annotated[list[str | fields.TokenIds], Field(fail_fast=True)]
    add_special_tokens: bool | None = None
    max_tokens: fields.Count | None = None
    logprobs: fields.TopCount | None = None
    echo: bool | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _few_prompts(cls, prompt: Any) -> Any:
        if _is_batch(prompt) and len(prompt) > MAX_CHOICES:
            raise ApiError(400, f"a request has at most {MAX_CHOICES} prompts", "prompt")
        return prompt

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, logprobs: Any) -> Any:
        return None if logprobs is False else logprobs

    def translate(self) -> GenerationRequest:
        given: Any = self.prompt if _is_batch(self.prompt) else [self.prompt]
        special = self.add_special_tokens is not False
        prompts = [Text(each, special) if isinstance(each, str) else each for each in given]
        prompt_logprobs = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            prompt_logprobs = max(self.logprobs, prompt_logprobs or 0)
        return replace(
            self._choices(prompts, self.logprobs),
            default_max_tokens=_COMPLETION_DEFAULT_TOKENS,
            prompt_logprobs=prompt_logprobs,
        )


class ChatBody(ChoicesBody, Conversation):
    logprobs: bool | None = None
    top_logprobs: fields.TopCount | None = None
    include_reasoning: bool | None = None

    def translate(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "it needs logprobs to be true", "top_logprobs")
        return self._choices([self.chat()], (self.top_logprobs or 0) if self.logprobs else None)


def _is_batch(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
