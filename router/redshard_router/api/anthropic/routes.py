"""The routes under /v1/messages."""

from functools import partial

from fastapi import FastAPI, Response

from redshard_router.api.anthropic.replies import MessageReply, error_response
from redshard_router.api.anthropic.schemas import CountBody, MessagesBody
from redshard_router.api.delivery import GenerationResponse
from redshard_router.api.dialect import Dialect
from redshard_router.api.service import Service

_MESSAGES = "/v1/messages"


def _add_routes(app: FastAPI, service: Service) -> None:
    @app.post(_MESSAGES)
    async def messages(body: MessagesBody) -> Response:
        """Write the assistant's next turn."""
        return GenerationResponse(service, body.translate(), partial(MessageReply, body))

    @app.post(f"{_MESSAGES}/count_tokens")
    async def count_tokens(body: CountBody) -> dict[str, int]:
        """The length of the prompt that these messages and tools make."""
        service.check_model(body.model)
        chat = body.chat()
        ids = await service.prompts.run([chat], partial(service.prompts.encode, chat))
        return {"input_tokens": len(ids)}


ANTHROPIC = Dialect(
    add_routes=_add_routes, error_response=error_response, generating_paths=(_MESSAGES,)
)
