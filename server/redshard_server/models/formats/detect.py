"""Tells a checkpoint's format from its own files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from redshard_router.settings import StartupError
from redshard_router.text.files import read_config
from redshard_server.models.formats.awq import Awq
from redshard_server.models.formats.base import Format, parse, unsupported
from redshard_server.models.formats.compressed import Compressed
from redshard_server.models.formats.fp8 import Fp8
from redshard_server.models.formats.gptq import Gptq
from redshard_server.models.formats.mxfp4 import Mxfp4
from redshard_server.models.formats.quark import Quark

_FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "awq": Awq,
    "compressed-tensors": Compressed,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": lambda _: Mxfp4(),
    "quark": Quark,
}
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""Where AutoGPTQ and AutoAWQ wrote their settings, with no name for the method."""


class _File(msgspec.Struct):
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None
    text_config: "_File | None" = None

    def quantisation(self) -> dict[str, Any]:
        inner = self.text_config.quantisation() if self.text_config else {}
        return self.quantization_config or self.compression_config or inner


def read_format(folder: Path) -> Format:
    config = parse(read_config(folder / "config.json"), _File).quantisation()
    for name, usual in _OWN_FILES.items():
        if (folder / name).is_file():  # Transformers drops keys that it does not know
            config = {"quant_method": usual} | read_config(folder / name) | config
    if not config:
        return Format()
    if not config.get("quant_method"):
        raise unsupported("a quantisation config that names no quant_method")
    if config.get("rotation"):  # GPTQModel's, which it applies to the inputs of down_proj
        raise unsupported("a rotation of activations")
    method = str(config["quant_method"]).lower()
    if method not in _FORMATS:
        raise StartupError(
            f"{folder}: quant_method {method!r} is not supported; these are: {', '.join(_FORMATS)}"
        )
    return _FORMATS[method](config)
