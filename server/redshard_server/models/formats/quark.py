"""AMD's Quark, which stores each type of weight as one of the other formats does."""

from fnmatch import fnmatch
from typing import Any

import msgspec
import torch

from redshard_kernels.quantised import Code, Scheme
from redshard_server.models.formats.awq import Across, PackMethod, read_across
from redshard_server.models.formats.base import Coded, Format, count, parse, unsupported
from redshard_server.models.formats.mxfp4 import MXFP4, read_pairs
from redshard_server.models.formats.rows import Rows, Size, read_rows
from redshard_server.models.formats.stored import Stored

_BYTES: dict[str, Code] = {"fp8_e4m3": "fp8", "int8": "int8"}
_OFFLINE = ("awq", "smooth", "autosmoothquant", "gptq", "gptaq", "qronos", "autoround")
"""These change only the weights. A rotation, say, may have to be applied to activations too."""


class _Weight(msgspec.Struct):
    dtype: str
    qscheme: str | None = None
    ch_axis: int | None = None
    group_size: Size | None = None
    symmetric: bool | None = None
    scale_format: str | None = None


class _Layer(msgspec.Struct):
    weight: _Weight | list[_Weight] | None = None


class _Algorithm(msgspec.Struct):
    name: str


class _Export(msgspec.Struct):
    pack_method: PackMethod = "reorder"
    weight_format: str = "real_quantized"


class _Config(msgspec.Struct):
    global_quant_config: _Layer
    layer_quant_config: dict[str, _Layer] = {}
    layer_type_quant_config: dict[str, _Layer] = {}
    exclude: list[str] = []
    algo_config: _Algorithm | list[_Algorithm] = []
    export: _Export = msgspec.field(default_factory=_Export)


class Quark(Format):
    def __init__(self, raw: dict[str, Any]) -> None:
        config = parse(raw, _Config)
        if config.export.weight_format != "real_quantized":
            raise unsupported(f"Quark's {config.export.weight_format} export")
        used = config.algo_config
        for algorithm in used if isinstance(used, list) else [used]:
            if algorithm.name not in _OFFLINE:
                raise unsupported(f"Quark's {algorithm.name} algorithm")
        usual = config.layer_type_quant_config.get("Linear", config.global_quant_config)
        excluded = [(pattern, _Layer()) for pattern in config.exclude]
        self.rules = [
            (pattern, _form(layer.weight, config.export.pack_method) if layer.weight else None)
            for pattern, layer in (*excluded, *config.layer_quant_config.items(), ("*", usual))
        ]
        self.schemes = [form.scheme for _, form in self.rules if form]

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        form = next(form for pattern, form in self.rules if fnmatch(module, pattern))
        names = [f"{module}.weight{part}" for part in ("", "_scale", "_zero_point")]
        if not (form and stored.holds(names[1], True)):
            return None
        if isinstance(form, Across):
            return read_across(stored, names, outputs, inputs, form)
        if form.scheme != MXFP4:
            return read_rows(stored, module, outputs, inputs, form)
        pairs = stored.claim(names[0], (outputs, count(inputs, 2)), [torch.uint8])
        scales = stored.claim(names[1], (outputs, count(inputs, MXFP4.group)), [torch.uint8])
        return read_pairs(pairs, scales)


def _form(weight: _Weight | list[_Weight], pack_method: PackMethod) -> Rows | Across:
    if isinstance(weight, list):
        raise unsupported("Quark's quantisation in two stages")
    zeros = torch.uint8 if weight.dtype == "int8" and not weight.symmetric else None
    match weight:
        case _Weight(dtype, "per_tensor") if dtype in _BYTES:
            if zeros:
                raise unsupported("Quark's int8 per_tensor with a zero point")
            return Rows(Scheme(_BYTES[dtype], 0, torch.float16), 0)
        case _Weight(dtype, "per_channel", ch_axis=0) if dtype in _BYTES:
            return Rows(Scheme(_BYTES[dtype], 0, torch.float16, zeros), 1)
        case _Weight("int4" | "uint4", "per_group", ch_axis=1 | -1, group_size=int(group)):
            scheme = Scheme("int4", group, torch.float16, torch.uint8)
            return Across(scheme, pack_method == "reorder", signed=weight.dtype == "int4")
        case _Weight("fp4", "per_group", ch_axis=1 | -1, group_size=32, scale_format="e8m0"):
            return Rows(MXFP4, 1)
    raise unsupported(f"Quark's {weight.dtype} {weight.qscheme}")
