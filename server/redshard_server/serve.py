"""`redshard serve`: starts the engine process, and runs the API process beside it.

The engine needs seconds to import torch and load. It is started first, and this process does its
own slow imports meanwhile, which is why they stand inside a function.
"""

import gc
import logging
import socket
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from redshard_router.settings import Settings, StartupError
from redshard_server.engine_process import ChildEngine
from redshard_server.hub import resolve, resolve_adapter, resolve_draft
from redshard_server.parallel.processes import die_with_parent
from redshard_server.parallel.torchrun import find_job

logger = logging.getLogger(__name__)

ENGINE_MODULE = "redshard_server.engine_main"
WRITE_TIMEOUT_SECONDS = 60
_BACKLOG = 2048


def serve(settings: Settings) -> int:
    """Serve until a signal ends the process, or return 1 when the engine fails."""
    if job := find_job():
        die_with_parent()
        if settings.data_parallel_size > 1:
            raise StartupError(
                "torchrun serves one replica; start a job for each, and balance them"
            )
        if job.rank:
            return job.follow(resolve(settings), resolve_draft(settings))
    with _listen(settings.host, settings.port) as listener, ExitStack() as stack:
        ranks = stack.enter_context(job.listen()) if job else None
        children = [
            stack.enter_context(ChildEngine(ENGINE_MODULE, replica, ranks))
            for replica in range(settings.data_parallel_size)
        ]
        import uvloop

        from redshard_server.tls import check_certificate

        if settings.ssl_certfile:
            check_certificate(settings.ssl_certfile, settings.ssl_keyfile)
        folder = resolve(settings)
        cause = uvloop.run(_run_api(settings, folder, listener, children))
    logger.error("Stopped: %s", cause)
    return 1


async def _run_api(
    settings: Settings, folder: Path, listener: socket.socket, children: list[ChildEngine]
) -> str:
    from redshard_router.api.adapters import Adapters
    from redshard_router.api.chats import ChatRenderer
    from redshard_router.api.engine_client import EngineClient
    from redshard_router.api.metrics import Metrics
    from redshard_router.messages import Start
    from redshard_router.text.defaults import load_defaults
    from redshard_router.text.tokenizer import Tokenizer

    tokenizer, metrics = Tokenizer(folder), Metrics()
    chats = ChatRenderer(folder, tokenizer, settings)
    defaults = load_defaults(folder, tokenizer, only_eos=settings.generation_config == "vllm")
    eos = chats.form.stop_tokens(defaults.eos_token_id)
    adapters = Adapters(settings, partial(resolve_adapter, settings))
    if draft := resolve_draft(settings):
        own = Tokenizer(draft)
        ids = range(0, min(own.size, tokenizer.size), 50)
        if any(own.token_bytes[token] != tokenizer.token_bytes[token] for token in ids):
            raise StartupError(f"{settings.draft_model} has another vocabulary than the model")
    start = Start(
        settings.without_secrets(), str(folder), tokenizer.size, eos, adapters.room,
        str(draft) if draft else None,
    )  # fmt: skip
    engine = EngineClient(children, start, metrics)
    await engine.start()
    try:
        from redshard_router.api.server import HttpServer
        from redshard_router.api.service import Service

        service = Service(
            settings=settings,
            folder=folder,
            tokenizer=tokenizer,
            chats=chats,
            defaults=defaults,
            eos=eos,
            engine=engine,
            limits=await engine.ready(),
            metrics=metrics,
            adapters=adapters,
        )
        server = HttpServer(service)
        # Later collections skip all that exists now, which keeps their pauses out of the streams.
        gc.freeze()
        # One step makes thousands of short-lived lists, which the default would scan over and over.
        gc.set_threshold(50_000)
        logger.info("Serving %s on %s", service.model_name, _url(listener, settings))
        await server.serve([listener])
        return await engine.stopped
    finally:
        engine.stop()


def _listen(host: str, port: int) -> socket.socket:
    """Take the port at once. Connections made during loading wait, and are then answered."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise StartupError(f"cannot listen on {host}:{port}: {reason}") from error
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this. The kernel drops one whose peer takes no data for that long,
        # which aborts its request as any disconnect does, and costs no timer for each write.
        milliseconds = WRITE_TIMEOUT_SECONDS * 1000
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def _url(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
