"""Events and errors in TGI's shapes."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct
from starlette.responses import Response

from redshard_router.api.dialect import Json, encode, json_response, sse
from redshard_router.api.generation import Generation
from redshard_router.api.tgi.schemas import Parameters
from redshard_router.api.types import ApiError, End, Event, ScoredToken
from redshard_router.messages import Score
from redshard_router.text.tokenizer import Tokenizer

_ERRORS = {
    400: (422, "validation"),
    401: (401, "unauthorized"),
    429: (429, "overloaded"),
    500: (424, "generation"),
    503: (503, "incomplete_generation"),
}


class _Token(Struct, gc=False):
    id: int
    text: str
    logprob: float
    special: bool


class _Chunk(Struct, gc=False, omit_defaults=True):
    index: int
    token: _Token
    generated_text: str | None
    details: Json | None
    top_tokens: list[_Token] | None = None


class TgiReply:
    def __init__(
        self,
        generation: Generation,
        *,
        tokenizer: Tokenizer,
        parameters: Parameters,
        prefix: str,
        headers: dict[str, str],
        in_list: bool,
    ) -> None:
        """`prefix` goes before each generated text, and `in_list` puts the whole reply in one."""
        self._requests = generation.requests
        self._tokenizer = tokenizer
        self._special = tokenizer.special_ids
        self._parameters = parameters
        self._prefix = prefix
        self._headers = headers
        self._in_list = in_list
        self._texts = [prefix]
        self._count = 0

    def stream(self, event: Event) -> bytes:
        """TGI sends each token alone, and the whole text with the last."""
        self._texts.append(event.text)
        end, data = event.end, []
        for token in event.scored:
            self._count += 1
            chunk = _Chunk(self._count, self._token(token), None, None)
            if token.score.top_ids:
                chunk.top_tokens = self._top_tokens(token.score)
            if end and not end.error and self._count == end.completion_tokens:
                chunk.generated_text = "".join(self._texts)
                if self._parameters.details:
                    chunk.details = self._summary(0, end) | {"input_length": end.prompt_tokens}
            data.append(b"data: %b\n\n" % encode(chunk))
        if end and end.error:
            data.append(sse(_error(end.error)[1]))
        return b"".join(data)

    def whole(self, events: Sequence[Event]) -> Response:
        best = max(events, key=_mean_logprob) if len(events) > 1 else events[0]
        document = self._text(best)
        if self._parameters.wants_details:
            document["details"] = self._details(best)
            if others := [self._text(e) | self._details(e) for e in events if e is not best]:
                document["details"]["best_of_sequences"] = others
        assert best.end is not None
        headers = self._headers | _measures(best.end)
        return json_response([document] if self._in_list else document, headers=headers)

    def failure(self, error: ApiError) -> Response:
        return error_response(error)

    def _text(self, event: Event) -> Json:
        return {"generated_text": self._prefix + event.text}

    def _summary(self, index: int, end: End) -> Json:
        reason = "stop_sequence" if isinstance(end.stop, str) else "eos_token"
        return {
            "finish_reason": "length" if end.reason == "length" else reason,
            "generated_tokens": end.completion_tokens,
            "seed": self._requests[index].sampling.seed if self._parameters.samples else None,
        }

    def _details(self, event: Event) -> Json:
        assert event.end is not None
        details = self._summary(event.index, event.end)
        details["prefill"] = self._prefill(event) if self._parameters.decoder_input_details else []
        details["tokens"] = [self._token(token) for token in event.scored]
        if self._parameters.top_n_tokens:
            details["top_tokens"] = [self._top_tokens(token.score) for token in event.scored]
        return details

    def _prefill(self, event: Event) -> list[Json]:
        logprobs = [None, *(score.logprob for score in event.prompt_scores)]
        return [
            {"id": token, "text": self._alone(token), "logprob": logprob}
            for token, logprob in zip(self._requests[event.index].prompt, logprobs, strict=True)
        ]

    def _token(self, token: ScoredToken) -> _Token:
        special = token.id in self._special
        text = self._alone(token.id) if special else token.text
        return _Token(token.id, text, token.score.logprob, special)

    def _top_tokens(self, score: Score) -> list[_Token]:
        return [
            _Token(token, self._alone(token), logprob, token in self._special)
            for token, logprob in zip(score.top_ids, score.top_logprobs, strict=True)
        ]

    def _alone(self, token: int) -> str:
        return self._tokenizer.all_token_bytes[token].decode(errors="replace")


def error_response(error: ApiError) -> Response:
    status, document = _error(error)
    return json_response(document, status)


def _error(error: ApiError) -> tuple[int, Json]:
    # To TGI an unknown adapter, like every fault of a field, is a failed validation.
    status, kind = _ERRORS.get(400 if error.param else error.status, (error.status, "validation"))
    prefix = "Input validation error: " if status == 422 else ""
    return status, {"error": prefix + error.message, "error_type": kind}


def _mean_logprob(event: Event) -> float:
    return fmean(token.score.logprob for token in event.scored)


def _measures(end: End) -> dict[str, str]:
    inference = end.prefill_seconds + end.decode_seconds
    seconds = {
        "x-total-time": end.seconds,
        "x-validation-time": end.admission_seconds,
        "x-queue-time": end.queue_seconds,
        "x-inference-time": inference,
        "x-time-per-token": inference / end.completion_tokens,
    }
    return {name: str(int(value * 1000)) for name, value in seconds.items()} | {
        "x-compute-time": f"{end.seconds:.6f}",
        "x-prompt-tokens": str(end.prompt_tokens),
        "x-generated-tokens": str(end.completion_tokens),
    }
