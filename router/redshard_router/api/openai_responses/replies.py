"""Events in the shapes of the Responses API."""

import time

from starlette.responses import Response

from redshard_router.api.blocks import Block, BlockReply, named_sse
from redshard_router.api.dialect import GAP, Json, encode, layout_of, new_id
from redshard_router.api.generation import Generation
from redshard_router.api.openai.replies import error_response
from redshard_router.api.openai_responses.schemas import ResponsesBody
from redshard_router.api.openai_responses.tools import INPUT
from redshard_router.api.types import ApiError, End
from redshard_router.text.conversations import parse_arguments

# For each type of item: the prefix of its id, what its events are called, and its text's name.
_ITEMS = {
    "message": ("msg_", "output_text", "text"),
    "reasoning": ("rs_", "reasoning_text", "text"),
    "function_call": ("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input", "input"),
}


class ResponseReply(BlockReply):
    def __init__(self, body: ResponsesBody, echo: Json, generation: Generation) -> None:
        """`echo` holds the fields of the request that a response repeats."""
        super().__init__()
        sampling = generation.requests[0].sampling
        self._key = new_id("")
        self._head = echo | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }
        self._functions = {function.tool.name: function for function in body.functions}
        self._sequence = -1
        self._layout = b""

    def failure(self, error: ApiError) -> Response:
        return error_response(error)

    def _document(self, end: End) -> Json:
        last = len(self._blocks) - 1
        output = [self._item(b, _status(end if b.index == last else None)) for b in self._blocks]
        document = self._response(_status(end)) | {"output": output, "usage": _usage(end)}
        if end.reason == "length":
            return document | {"incomplete_details": {"reason": "max_output_tokens"}}
        return document | {"completed_at": int(time.time())}

    def _begin(self) -> bytes:
        response = self._response("in_progress")
        return b"".join(self._event(kind, response=response) for kind in ("created", "in_progress"))

    def _open(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        place = _place(block, item)
        data = self._event("output_item.added", output_index=block.index, item=item)
        if "content" in item:
            data += self._event("content_part.added", **place, part=_part(block, ""))
        kind = f"response.{_ITEMS[item['type']][1]}.delta"
        scores = _scores(block)
        layout = layout_of(named_sse(kind, sequence_number=GAP, **place, delta=GAP, **scores))
        # A custom tool's text is known only once the JSON around it is whole.
        self._layout = (
            b"" if item["type"] == "custom_tool_call" else layout.replace(b"%b", b"%d", 1)
        )
        return data

    def _delta(self, text: str) -> bytes:
        if not self._layout:
            return b": writing\n\n"
        self._sequence += 1
        return self._layout % (self._sequence, encode(text))

    def _close(self, block: Block, end: End | None) -> bytes:
        item = self._item(block, _status(end))
        place, (_, kind, name) = _place(block, item), _ITEMS[item["type"]]
        text = item.get(name, block.text)
        data = b"" if self._layout else self._event(f"{kind}.delta", **place, delta=text)
        data += self._event(f"{kind}.done", **place, **{name: text}, **_scores(block))
        if "content" in item:
            data += self._event("content_part.done", **place, part=item["content"][0])
        return data + self._event("output_item.done", output_index=block.index, item=item)

    def _finish(self, end: End) -> bytes:
        return self._event(_status(end), response=self._document(end))

    def _fail(self, error: ApiError) -> bytes:
        fault = {"error": {"code": "server_error", "message": error.message}}
        return self._event("failed", response=self._response("failed") | fault)

    def _event(self, kind: str, **fields: object) -> bytes:
        self._sequence += 1
        return named_sse(f"response.{kind}", sequence_number=self._sequence, **fields)

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        return self._head | unknown | {"status": status, "output": []}

    def _item(self, block: Block, status: str) -> Json:
        """One that is in progress is still empty."""
        text = "" if status == "in_progress" else block.text
        key = f"{self._key}{block.index}"
        item: Json = {}
        if block.kind == "arguments":
            kind = "function_call"
            item |= {"call_id": f"call_{key}", "name": block.name}
            if function := self._functions.get(block.name):
                item["name"] = function.name
                item |= {"namespace": function.namespace} if function.namespace else {}
                if function.is_custom:
                    given = parse_arguments(text).get(INPUT)
                    kind, text = "custom_tool_call", given if isinstance(given, str) else text
            item[_ITEMS[kind][2]] = text
        else:
            kind = "message" if block.kind == "content" else "reasoning"
            item = {"role": "assistant"} if kind == "message" else {"summary": []}
            item["content"] = [_part(block, text)] if text else []
        return {"id": _ITEMS[kind][0] + key, "type": kind, "status": status, **item}


def _status(end: End | None) -> str:
    return "incomplete" if end and end.reason == "length" else "completed"


def _place(block: Block, item: Json) -> Json:
    place = {"item_id": item["id"], "output_index": block.index}
    return place | {"content_index": 0} if "content" in item else place


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _scores(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "content" else {}


def _usage(end: End) -> Json:
    return {
        "input_tokens": end.prompt_tokens,
        "input_tokens_details": {"cached_tokens": end.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": end.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
        "total_tokens": end.prompt_tokens + end.completion_tokens,
    }
