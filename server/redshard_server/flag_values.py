"""Readers for the values of flags. Each refuses bad text in the way that argparse reports."""

import json
import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from decimal import Decimal
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, TypeVar

from redshard_router.settings import MAX_DRAFTS, StartupError
from redshard_router.text.files import read_text

Number = TypeVar("Number", int, float)

_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def _number(
    kind: Callable[[str], Number], allowed: Callable[[Number], bool], wanted: str
) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        refusal = ArgumentTypeError(f"{text!r} is not {wanted}")
        try:
            value = kind(text)
        except ValueError:
            raise refusal from None
        if not allowed(value):
            raise refusal
        return value

    return parse


def _multiplied(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text):
        return int(Decimal(match[1]) * _MULTIPLES[match[2]])
    return int(text)


count = _number(_multiplied, lambda n: 0 < n < 2**31, "a positive integer, such as 4096 or 32k")
port = _number(int, lambda n: 0 <= n <= 65535, "a port from 0 to 65535")
drafts = _number(int, lambda n: 0 <= n <= MAX_DRAFTS, f"a number from 0 to {MAX_DRAFTS}")
seconds = _number(int, lambda n: 0 <= n < 2**31, "a whole number of seconds")
share = _number(float, lambda x: 0 < x <= 1, "above 0 and at most 1")


def length(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else count(text)


def template(text: str) -> str:
    """As in vLLM, a value with a brace or a line break is the template, and any other a path."""
    if set(text) & set("{}\n"):
        return text
    try:
        source = read_text(Path(os.path.expanduser(text)))
    except StartupError as error:
        raise ArgumentTypeError(str(error)) from None
    if not source.strip():
        raise ArgumentTypeError(f"{text} is empty")
    return source


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := _json(text), dict):
        raise ArgumentTypeError(f"{text!r} is not a JSON object")
    return value


def origins(text: str) -> list[str]:
    """A JSON list, as vLLM takes, or origins between commas."""
    listed = _json(text)
    names = [
        str(name).strip() for name in (listed if isinstance(listed, list) else text.split(","))
    ]
    for name in names:
        # Browsers send no path and no pattern, so a value with either would never match.
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", name):
            raise ArgumentTypeError(f"{name!r} is not * or an origin like https://example.com")
    return names


def adapter(text: str) -> str:
    """NAME=PATH, from that or from vLLM's JSON object."""
    if isinstance(fields := _json(text), dict):
        text = f"{fields.get('name', '')}={fields.get('path', '')}"
    if not re.fullmatch(r"[^=]+=.+", text):
        raise ArgumentTypeError(f"{text!r} is not NAME=PATH")
    return text


def url_prefix(text: str) -> str:
    if text and not text.startswith("/"):
        raise ArgumentTypeError(f"{text!r} does not start with /")
    return text.rstrip("/")


def collector(text: str) -> str:
    """An OTLP collector's URL. vLLM's users write a plain gRPC one with grpc:// or no scheme."""
    if not (match := re.fullmatch(r"(?:grpc://|(https?://))?([^/\s]+(?:/[^/\s]+)*)/?", text)):
        raise ArgumentTypeError("it must be a URL like http://collector:4317")
    if not any(distributions(name="opentelemetry-exporter-otlp")):
        raise ArgumentTypeError("it needs the otel extra: pip install '.[otel]' in the project")
    return (match[1] or "http://") + match[2]


def secret(text: str) -> str:
    """Files of secrets often end in a line break. The refusal does not quote the value."""
    key = text.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ArgumentTypeError("it must be printable ASCII, and not empty")
    return key


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError:
        return None
