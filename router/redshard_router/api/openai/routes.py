"""The routes under /v1, and vLLM's /detokenize."""

import time
from functools import partial
from typing import Any

from fastapi import FastAPI, Response

from redshard_router.api.delivery import GenerationResponse
from redshard_router.api.dialect import Dialect, Json
from redshard_router.api.openai import tokens
from redshard_router.api.openai.adapters import add_adapter_routes
from redshard_router.api.openai.chat import ChatReply, ParsedChatReply
from redshard_router.api.openai.completions import CompletionReply
from redshard_router.api.openai.logprobs import LogprobWriter
from redshard_router.api.openai.replies import OpenAiReply, error_response
from redshard_router.api.openai.schemas import ChatBody, ChoicesBody, CompletionBody
from redshard_router.api.service import Service
from redshard_router.api.types import GenerationRequest

_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"


def _add_routes(app: FastAPI, service: Service) -> None:
    created = int(time.time())
    by_text = LogprobWriter(service.tokenizer, service.tokenizer.label)
    by_id = LogprobWriter(service.tokenizer, "token_id:{}".format)

    def respond(
        body: ChoicesBody, asked: GenerationRequest, shape: type[OpenAiReply[Any]]
    ) -> Response:
        writer = by_id if body.return_tokens_as_token_ids else by_text
        return GenerationResponse(service, asked, partial(shape, writer, body))

    @app.post(_COMPLETIONS)
    async def completions(body: CompletionBody) -> Response:
        """Continue a prompt."""
        return respond(body, body.translate(), CompletionReply)

    @app.post(_CHAT)
    async def chat_completions(body: ChatBody) -> Response:
        """Write the assistant's next turn."""
        asked = body.translate()
        parsed = asked.chat and service.chats.is_parsed(asked.chat)
        return respond(body, asked, ParsedChatReply if parsed else ChatReply)

    def describe(name: str) -> Json:
        offered = service.adapters.offered.get(name)
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "redshard",
            "root": offered.source if offered else service.model_name,
            "parent": service.model_name if offered else None,
            "max_model_len": service.limits.max_model_len,
        }

    @app.get("/v1/models")
    async def models() -> Json:
        """The served model under each of its names, with its context length, then its adapters."""
        names = [*service.model_names, *service.adapters.offered]
        return {"object": "list", "data": [*map(describe, names)]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        """One entry of that list."""
        service.check_model(name)
        return describe(name or service.model_name)

    @app.post("/detokenize")
    async def detokenize(body: tokens.DetokenizeBody) -> Response:
        """The text of some token ids."""
        return await tokens.detokenize(service, body)

    if service.settings.allow_runtime_lora_updating:
        add_adapter_routes(app, service.adapters)


OPENAI = Dialect(
    add_routes=_add_routes, error_response=error_response, generating_paths=(_COMPLETIONS, _CHAT)
)
