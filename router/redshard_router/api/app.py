"""The FastAPI application: the dialects' routes, health, metrics and errors."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from redshard_router.api.access import KeyCheck, LoadCheck, Refuse, route_path
from redshard_router.api.anthropic.routes import ANTHROPIC
from redshard_router.api.dialect import Dialect, Json
from redshard_router.api.errors import as_api_error
from redshard_router.api.intake import Intake
from redshard_router.api.journal import ID_HEADER, request_id
from redshard_router.api.large_bodies import route_class
from redshard_router.api.metrics import Outcome
from redshard_router.api.openai.routes import OPENAI
from redshard_router.api.openai.tokens import tokenize as vllm_tokenize
from redshard_router.api.openai_responses.routes import RESPONSES
from redshard_router.api.service import Service
from redshard_router.api.tgi.routes import TGI
from redshard_router.api.tgi.tokens import tokenize as tgi_tokenize
from redshard_router.api.types import ApiError
from redshard_router.api.ui.routes import add_ui_route

DIALECTS = (OPENAI, RESPONSES, ANTHROPIC, TGI)
_GENERATING = {path for dialect in DIALECTS for path in dialect.generating_paths}


def create_app(service: Service) -> FastAPI:
    # The documentation pages are off because they load their scripts from another site.
    app = FastAPI(title="Redshard", version=version("redshard"), docs_url=None, redoc_url=None)
    app.root_path = service.settings.root_path
    app.router.route_class = route_class({*_GENERATING, "/tokenize", "/v1/messages/count_tokens"})
    owners: dict[str, Dialect] = {}
    for dialect in DIALECTS:
        known = len(app.routes)
        dialect.add_routes(app, service)
        owners |= {route.path: dialect for route in app.routes[known:] if isinstance(route, Route)}
    _add_shared_routes(app, service)
    add_ui_route(app)

    async def refuse(request: Request, cause: Exception) -> Response:
        error = as_api_error(cause)
        path = getattr(request.scope.get("route"), "path", route_path(request.scope))
        dialect = owners.get(path, OPENAI)
        # A generation reports its failure as an event and counts its own outcome.
        # What is raised on a generating route never became one.
        if request.method == "POST" and path in dialect.generating_paths:
            outcome = _outcome(cause, error)
            service.metrics.outcomes[outcome] += 1
            service.journal.refused(request.scope, outcome, error.status)
        response = dialect.error_response(error)
        response.headers[ID_HEADER] = request_id(request.scope)
        if isinstance(cause, HTTPException) and cause.headers:
            response.headers.update(cause.headers)
        if error.status == 429:
            response.headers["retry-after"] = "1"
        return response

    for kind in (ApiError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    _add_middleware(app, service, refuse)
    return app


def _add_middleware(app: FastAPI, service: Service, refuse: Refuse) -> None:
    """A request meets these from last to first, so a browser's preflight needs no key."""
    settings = service.settings
    app.add_middleware(Intake, settings.payload_limit, service.limits.max_model_len)
    limit = settings.max_concurrent_requests
    app.add_middleware(LoadCheck, service.engine.check_room, limit, _GENERATING, refuse)
    if settings.api_key:
        app.add_middleware(KeyCheck, settings.api_key, refuse)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )


def _add_shared_routes(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize")
    async def tokenize(body: Json) -> Response:
        """TGI's form for a body with `inputs`, and vLLM's for `prompt` or `messages`."""
        dialect, answer = (TGI, tgi_tokenize) if "inputs" in body else (OPENAI, vllm_tokenize)
        try:
            return await answer(service, body)
        except (ApiError, ValidationError) as error:
            return dialect.error_response(as_api_error(error))

    @app.get("/", response_class=Response)
    @app.get("/health", response_class=Response)
    @app.get("/ping", response_class=Response)
    @app.post("/ping", response_class=Response)
    async def health() -> Response:
        """200 while the engine serves, and 503 while it stalls or restarts."""
        service.engine.check_ready()
        return Response()

    @app.get("/health/live", response_class=Response)
    async def liveness() -> Response:
        """200 until the server has given up on its engine."""
        service.engine.check_alive()
        return Response()

    @app.get("/version")
    async def server_version() -> dict[str, str]:
        """Redshard's own version."""
        return {"version": app.version}

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """The metrics, in Prometheus's text format."""
        text = service.metrics.render(service.model_name, service.limits.page_size)
        return Response(text, media_type="text/plain; version=0.0.4")


def _outcome(cause: Exception, error: ApiError) -> Outcome:
    if isinstance(cause.__cause__, ClientDisconnect):
        return "abort"
    return "rejected" if error.status < 500 else "error"
