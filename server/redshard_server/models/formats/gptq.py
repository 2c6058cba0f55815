"""GPTQ: words that run down the inputs, with groups that act-order may scatter."""

from typing import Any

import msgspec
import torch

from redshard_kernels.quantised import Scheme
from redshard_router.settings import StartupError
from redshard_server.models.formats.base import (
    HEAD,
    INTEGERS,
    Block,
    Coded,
    Format,
    count,
    matches,
    parse,
    unpack,
    unsupported,
)
from redshard_server.models.formats.stored import Stored, upload

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class _Config(msgspec.Struct):
    bits: int
    group_size: int = -1
    sym: bool = False
    checkpoint_format: str = ""
    format: str = "gptq"
    is_marlin_format: bool = False
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any] | bool] = {}
    """Changes for the modules that match a pattern. One that starts with -: excludes them."""


class Gptq(Format):
    def __init__(self, raw: dict[str, Any]) -> None:
        self.config = config = parse(raw, _Config)
        layout = "marlin" if config.is_marlin_format else config.checkpoint_format or config.format
        if layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"GPTQ in the {layout} layout")
        self.zeros_less_one = layout == "gptq"
        self.rules = {
            pattern.removeprefix("+:").removeprefix("-:"): (
                None
                if pattern.startswith("-:") or not isinstance(changes, dict)
                else _scheme(parse(raw | changes, _Config))
            )
            for pattern, changes in config.dynamic.items()
        }
        self.schemes = [_scheme(config), *filter(None, self.rules.values())]

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        usual = self.schemes[0]
        ruled = next((s for pattern, s in self.rules.items() if matches(pattern, module)), usual)
        planned = ruled is not None and (module != HEAD or self.config.lm_head)
        if not stored.holds(f"{module}.qweight", planned):
            return None
        scheme = ruled or usual
        bits, groups = scheme.bits, count(inputs, scheme.group)
        words = stored.claim(
            f"{module}.qweight", (count(inputs, 32 // bits), outputs), [torch.int32]
        )
        scales = stored.claim(f"{module}.scales", (groups, outputs))
        zeros = stored.claim(
            f"{module}.qzeros", (groups, count(outputs, 32 // bits)), [torch.int32]
        )
        if f"{module}.bias" in stored and not stored[f"{module}.bias"].any():
            stored.skip(f"{module}.bias")  # AutoGPTQ gave every module one
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
        plus = _ONE_IN_EACH_FIELD[bits] * self.zeros_less_one

        def read(rows: slice, columns: slice, device: torch.device) -> Block:
            points = unpack(zeros, bits, slice(None), rows, device, plus=plus).T
            if scheme.zeros is None and (points != 2 ** (bits - 1)).any():
                raise StartupError(
                    f"{module}.qzeros contradicts the config's sym or checkpoint_format"
                )
            codes = unpack(words.T, bits, rows, columns, device)
            return Block(codes, upload(scales.T[rows], device), points if scheme.zeros else None)

        scattered = stored.groups(f"{module}.g_idx", inputs, groups)
        return Coded(scheme._replace(scales=scales.dtype), read, scattered)


def _scheme(config: _Config) -> Scheme:
    if config.bits not in INTEGERS:
        raise unsupported(f"GPTQ with {config.bits} bits")
    zeros = None if config.sym else torch.uint8
    return Scheme(INTEGERS[config.bits], max(config.group_size, 0), torch.float16, zeros)
