"""`redshard launch`, the image's entry point: it starts as TGI's image or vLLM's would."""

import ipaddress
import logging
import os
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path

from redshard_router.settings import Settings
from redshard_server.cli.arguments import Arguments

logger = logging.getLogger(__name__)

DATA = Path("/data")
HEALTH_URL = Path("/run/redshard/health-url")
"""The image's health check reads this, since it is not given the arguments."""
_EVERY_ADDRESS = "0.0.0.0"
_TGI_PORT = 80
# Images without an entry point take the command too.
_COMMANDS = (
    "vllm serve",
    "serve",
    "text-generation-launcher",
    "python -m vllm.entrypoints.openai.api_server",
    "python3 -m vllm.entrypoints.openai.api_server",
)


def container_settings(words: Sequence[str], environ: MutableMapping[str, str]) -> Settings:
    """Also points the libraries' caches at the volume, in `environ`, unless they are set there."""
    settings = _settings(Arguments(_without_command(list(words))), environ)
    with suppress(OSError):  # The folder exists only in the image, which may be read-only.
        HEALTH_URL.write_text(_health_url(settings))
    return settings


def _settings(arguments: Arguments, environ: MutableMapping[str, str]) -> Settings:
    if os.access(DATA, os.W_OK):
        environ.setdefault("TRITON_CACHE_DIR", str(DATA / "triton"))
    if arguments.names_a_model:
        settings = arguments.settings(environ, host=_EVERY_ADDRESS)
        if environ.get("API_KEY") and not settings.api_key:
            logger.warning("No key is required: API_KEY is for TGI's arguments. Set VLLM_API_KEY")
        return settings

    # TGI's earlier images kept models in the volume itself, and its later ones in hub/ there.
    is_flat = not {"HF_HOME", "HF_HUB_CACHE"} & environ.keys() and any(DATA.glob("models--*"))
    environ.setdefault("HF_HOME", str(DATA))
    variables = dict(environ)
    if not _is_address(variables.get("HOSTNAME", "")):
        variables.pop("HOSTNAME", None)  # It is the container's own name.
    return arguments.settings(
        variables,
        tgi_variables=True,
        host=_EVERY_ADDRESS,
        port=_TGI_PORT,
        download_dir=str(DATA) if is_flat and not (DATA / "hub").exists() else None,
    )


def _health_url(settings: Settings) -> str:
    host = {_EVERY_ADDRESS: "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.ssl_certfile else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.port}/health"


def _without_command(words: list[str]) -> list[str]:
    for command in map(str.split, _COMMANDS):
        if words[: len(command)] == command:
            return words[len(command) :]
    return words


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
