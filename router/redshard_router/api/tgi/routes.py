"""TGI's own routes."""

import re
from functools import partial

from fastapi import FastAPI, Response

from redshard_router.api.delivery import GenerationResponse
from redshard_router.api.dialect import Dialect, Json
from redshard_router.api.fields import MAX_STOPS
from redshard_router.api.prompts import THREADS
from redshard_router.api.requests import MAX_CHOICES, MAX_N, check_repeated
from redshard_router.api.service import Service
from redshard_router.api.tgi.replies import TgiReply, error_response
from redshard_router.api.tgi.schemas import GenerateBody, RootBody

_GENERATE, _STREAM, _ROOT = "/generate", "/generate_stream", "/"


def _add_routes(app: FastAPI, service: Service) -> None:
    context = service.limits.max_model_len

    def respond(body: GenerateBody, *, stream: bool, at_root: bool = False) -> Response:
        parameters = body.given_parameters()
        full_text = at_root if parameters.return_full_text is None else parameters.return_full_text
        prefix = body.inputs if full_text else ""
        check_repeated(prefix, parameters.best_of or 1, "inputs")
        headers = {"x-compute-type": "redshard", "x-compute-characters": str(len(body.inputs))}
        reply = partial(
            TgiReply,
            tokenizer=service.tokenizer,
            parameters=parameters,
            prefix=prefix,
            headers=headers,
            in_list=at_root,
        )
        return GenerationResponse(service, body.translate(context, stream=stream), reply, headers)

    @app.post(_GENERATE)
    async def generate(body: GenerateBody) -> Response:
        """Continue a text."""
        return respond(body, stream=False)

    @app.post(_STREAM)
    async def generate_stream(body: GenerateBody) -> Response:
        """Continue a text, with an event for each token."""
        return respond(body, stream=True)

    @app.post(_ROOT)
    async def generate_either(body: RootBody) -> Response:
        """Continue a text, streamed or as a list of one reply."""
        return respond(body, stream=bool(body.stream), at_root=True)

    @app.get("/info")
    async def info() -> Json:
        """The model and the limits."""
        # The hub's cache names each snapshot's folder by its commit.
        commit = re.fullmatch("[0-9a-f]{40}", service.folder.name)
        return {
            "model_id": service.model_name,
            "model_sha": commit and commit[0],
            "model_pipeline_tag": "text-generation",
            # Without the flag there is no limit, and this is how many the KV pool could hold.
            "max_concurrent_requests": service.settings.max_concurrent_requests
            or service.limits.kv_tokens // service.limits.page_size,
            "max_best_of": MAX_N,
            "max_stop_sequences": MAX_STOPS,
            "max_input_tokens": service.prompts.max_tokens,
            "max_total_tokens": context,
            "validation_workers": THREADS,
            "max_client_batch_size": MAX_CHOICES,
            "router": "redshard",
            "version": app.version,
            "sha": None,
            "docker_label": None,
        }


TGI = Dialect(
    add_routes=_add_routes,
    error_response=error_response,
    generating_paths=(_GENERATE, _STREAM, _ROOT),
)
