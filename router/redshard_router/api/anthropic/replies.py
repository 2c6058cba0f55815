"""Events and errors in Anthropic's shapes."""

from starlette.responses import Response

from redshard_router.api.anthropic.schemas import MessagesBody
from redshard_router.api.anthropic.signatures import sign
from redshard_router.api.blocks import Block, BlockReply, named_sse
from redshard_router.api.dialect import GAP, Json, encode, json_response, layout_of, new_id
from redshard_router.api.generation import Generation
from redshard_router.api.types import ApiError, End
from redshard_router.text.conversations import parse_arguments

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "content": {"type": "text_delta", "text": GAP},
    "reasoning": {"type": "thinking_delta", "thinking": GAP},
    "arguments": {"type": "input_json_delta", "partial_json": GAP},
}


class MessageReply(BlockReply):
    def __init__(self, body: MessagesBody, generation: Generation) -> None:
        super().__init__()
        model = generation.model
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._limit = generation.asked.default_max_tokens
        self._prompt_tokens = len(generation.requests[0].prompt)
        self._hides_reasoning = body.thinking is not None and body.thinking.display == "omitted"
        self._hiding = False
        self._layout = b""

    def failure(self, error: ApiError) -> Response:
        return error_response(error)

    def _document(self, end: End) -> Json:
        content = [self._content(block, block.text) for block in self._blocks]
        return {**self._head, "content": content, **self._stop(end), "usage": _final_usage(end)}

    def _begin(self) -> bytes:
        empty = {"content": [], **_stopped(None), "usage": _usage(self._prompt_tokens)}
        return named_sse("message_start", message={**self._head, **empty})

    def _open(self, block: Block) -> bytes:
        self._hiding = self._hides_reasoning and block.kind == "reasoning"
        self._layout = layout_of(_delta_event(block, _DELTAS[block.kind]))
        content = self._content(block, "") | (
            {"signature": ""} if block.kind == "reasoning" else {}
        )
        return named_sse("content_block_start", index=block.index, content_block=content)

    def _delta(self, text: str) -> bytes:
        # Empty deltas keep a client from taking hidden reasoning for a stalled stream.
        return self._layout % encode("" if self._hiding else text)

    def _close(self, block: Block, end: End | None) -> bytes:
        stop = named_sse("content_block_stop", index=block.index)
        if block.kind != "reasoning":
            return stop
        signature = self._content(block, block.text)["signature"]
        return _delta_event(block, {"type": "signature_delta", "signature": signature}) + stop

    def _finish(self, end: End) -> bytes:
        delta = named_sse("message_delta", delta=self._stop(end), usage=_final_usage(end))
        return delta + named_sse("message_stop")

    def _fail(self, error: ApiError) -> bytes:
        return named_sse("error", **_fault(error))

    def _content(self, block: Block, text: str) -> Json:
        if block.kind == "content":
            return {"type": "text", "text": text, "citations": None}
        if block.kind == "reasoning":
            shown, hidden = ("", text) if self._hides_reasoning else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": sign(hidden)}
        call = {"id": new_id("toolu_"), "name": block.name, "input": parse_arguments(text)}
        return {"type": "tool_use", **call, "caller": {"type": "direct"}}

    def _stop(self, end: End) -> Json:
        if isinstance(end.stop, str):
            return _stopped("stop_sequence", end.stop)
        reason = "tool_use" if end.called else "end_turn"
        if end.reason == "length":
            reached = end.completion_tokens == self._limit
            reason = "max_tokens" if reached else "model_context_window_exceeded"
        return _stopped(reason)


def error_response(error: ApiError) -> Response:
    return json_response({"type": "error", **_fault(error)}, error.status)


def _fault(error: ApiError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error")
    return {"error": {"type": kind, "message": error.message}, "request_id": None}


def _delta_event(block: Block, delta: object) -> bytes:
    return named_sse("content_block_delta", index=block.index, delta=delta)


def _stopped(reason: str | None, sequence: str | None = None) -> Json:
    unused = dict.fromkeys(("stop_details", "container"))
    return {"stop_reason": reason, "stop_sequence": sequence, **unused}


def _final_usage(end: End) -> Json:
    return _usage(end.prompt_tokens, end.cached_tokens, end.completion_tokens, end.reasoning_tokens)


def _usage(prompt: int, cached: int = 0, output: int = 0, thinking: int = 0) -> Json:
    """Anthropic counts cached tokens apart from the rest of the input."""
    return {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": thinking},
        **dict.fromkeys(("cache_creation", "inference_geo", "server_tool_use", "service_tier")),
    }
