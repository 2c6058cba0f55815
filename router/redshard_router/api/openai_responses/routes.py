"""The route /v1/responses."""

from functools import partial

from fastapi import FastAPI, Response

from redshard_router.api.delivery import GenerationResponse
from redshard_router.api.dialect import Dialect
from redshard_router.api.openai.replies import error_response
from redshard_router.api.openai_responses.echo import echo
from redshard_router.api.openai_responses.replies import ResponseReply
from redshard_router.api.openai_responses.schemas import ResponsesBody
from redshard_router.api.service import Service

_RESPONSES = "/v1/responses"


def _add_routes(app: FastAPI, service: Service) -> None:
    @app.post(_RESPONSES)
    async def responses(body: ResponsesBody) -> Response:
        """Write the assistant's next turn. Nothing is stored."""
        asked = body.translate()
        return GenerationResponse(service, asked, partial(ResponseReply, body, echo(body)))


RESPONSES = Dialect(
    add_routes=_add_routes, error_response=error_response, generating_paths=(_RESPONSES,)
)
