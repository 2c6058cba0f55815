"""Events and errors in OpenAI's shapes: what completions and chat completions have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, TypeVar

from msgspec import Raw
from msgspec.structs import replace
from starlette.responses import Response

from redshard_router.api.dialect import GAP, Json, encode, json_response, layout_of, new_id, sse
from redshard_router.api.generation import Generation
from redshard_router.api.openai.logprobs import LogprobWriter
from redshard_router.api.openai.schemas import ChoicesBody
from redshard_router.api.types import ApiError, End, Event

_DONE = b"data: [DONE]\n\n"

Body = TypeVar("Body", bound=ChoicesBody)


class OpenAiReply(ABC, Generic[Body]):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, writer: LogprobWriter, body: Body, generation: Generation) -> None:
        self._writer = writer
        self._body = body
        self._asked = asked = generation.asked
        self._requests = requests = generation.requests
        self._head = {
            "id": new_id(self.id_prefix),
            "object": self.chunk_object if asked.stream else self.whole_object,
            "created": int(time.time()),
            "model": generation.model,
        }
        options = body.stream_options
        self._with_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.continuous_usage_stats) and self._with_usage
        self._with_logprobs = asked.logprobs is not None
        self._fits_layout = not (body.return_token_ids or self._running_usage)

        self._opened: set[int] = set()
        self._counts = [0] * len(requests)
        self._ends: dict[int, End] = {}
        self._layouts: list[bytes | None] = [None] * len(requests)

    def whole(self, events: Sequence[Event]) -> Response:
        return json_response(self._document(events) | {"usage": self._total_usage()})

    def failure(self, error: ApiError) -> Response:
        return error_response(error)

    def stream(self, event: Event) -> bytes:
        if event.end is not None:
            return self._close(event, event.end)
        if (layout := self._layouts[event.index]) is None:
            if self._fits_layout:
                self._layouts[event.index] = self._layout(event.index, self._content(GAP))
            return self._chunk(event)
        if self._with_logprobs:
            return layout % (encode(event.text), encode(self._logprobs(event)))
        return layout % encode(event.text)

    @abstractmethod
    def _content(self, text: str | Raw) -> Json:
        """The part of a choice that carries the text."""

    @abstractmethod
    def _logprobs(self, event: Event) -> object: ...

    @abstractmethod
    def _open(self, event: Event, document: Json) -> Json:
        """The first appearance of a choice, which may add to the document around it."""

    def _said(self, event: Event) -> Json:
        return self._content(event.text)

    def _choice(self, event: Event) -> Json:
        choice = {"index": event.index, **self._said(event)}
        choice["logprobs"] = self._logprobs(event) if self._with_logprobs else None
        choice["finish_reason"] = None
        if end := event.end:
            asked_for = isinstance(end.stop, str) or end.stop in self._asked.stop_token_ids
            choice["finish_reason"] = "tool_calls" if end.called else end.reason
            choice["stop_reason"] = end.stop if asked_for else None
        if self._body.return_token_ids:
            choice["token_ids"] = event.tokens
        return choice

    def _about_prompt(self, event: Event) -> Json:
        about: Json = {}
        prompt = self._requests[event.index].prompt
        if self._body.return_token_ids:
            about["prompt_token_ids"] = prompt
        if (count := self._body.prompt_logprobs) is not None:
            about["prompt_logprobs"] = self._writer.prompt(prompt, event.prompt_scores, count)
        return about

    def _document(self, events: Sequence[Event]) -> Json:
        document: Json = {**self._head, "choices": []}
        for event in events:
            opened = event.index in self._opened
            self._opened.add(event.index)
            if event.end:
                self._ends[event.index] = event.end
            choice = self._choice(event) if opened else self._open(event, document)
            document["choices"].append(choice)
        return document

    def _chunk(self, event: Event) -> bytes:
        document = self._document([event])
        if self._running_usage:
            self._counts[event.index] += len(event.tokens)
            prompt = self._requests[event.index].prompt
            document["usage"] = _usage(len(prompt), self._counts[event.index])
        elif self._with_usage:
            document["usage"] = None
        return sse(document)

    def _layout(self, index: int, said: Json) -> bytes:
        """Between a choice's first chunk and its last, only its text and scores change."""
        logprobs = GAP if self._with_logprobs else None
        choice = {"index": index, **said, "logprobs": logprobs}
        document = {**self._head, "choices": [choice | {"finish_reason": None}]}
        return layout_of(sse(document | ({"usage": None} if self._with_usage else {})))

    def _close(self, event: Event, end: End) -> bytes:
        if end.error:
            rest = self._chunk(replace(event, end=None)) if event.text or event.pieces else b""
            return rest + sse(_error_document(end.error)) + _DONE
        chunk = self._chunk(event)
        if event.last and self._with_usage:
            chunk += sse({**self._head, "choices": [], "usage": self._total_usage()})
        return chunk + _DONE if event.last else chunk

    def _total_usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [end for index, end in self._ends.items() if index % self._asked.n == 0]
        completion_tokens = sum(end.completion_tokens for end in self._ends.values())
        usage = _usage(sum(end.prompt_tokens for end in firsts), completion_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": sum(e.cached_tokens for e in firsts)}
        if reasoned := sum(end.reasoning_tokens for end in self._ends.values()):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoned}
        return usage


def error_response(error: ApiError) -> Response:
    return json_response(_error_document(error), error.status)


def _error_document(error: ApiError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    fault = {"message": error.message, "type": kind, "param": error.param, "code": error.status}
    return {"error": fault}


def _usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
