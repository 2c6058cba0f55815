"""compressed-tensors: each group of modules has a scheme, of packed integers or of bytes."""

from typing import Any

import msgspec
import torch

from redshard_kernels.quantised import Code, Scheme
from redshard_router.settings import StartupError
from redshard_server.models.formats.base import Coded, Format, matches, parse, unsupported
from redshard_server.models.formats.rows import Rows, Size, read_rows
from redshard_server.models.formats.stored import Stored

_PACKED = "pack-quantized"
_LAYOUTS = (_PACKED, "float-quantized", "int-quantized", "naive-quantized")
_CODES: dict[tuple[str, int], Code] = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8"}


class _Weights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str = ""
    group_size: int = 0
    block_structure: tuple[Size, Size] = (128, 128)


class _Group(msgspec.Struct):
    targets: list[str]
    weights: dict[str, Any] | None = None
    format: str | None = None


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    ignore: list[str] = []
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}


class Compressed(Format):
    def __init__(self, raw: dict[str, Any]) -> None:
        config = parse(raw, _Config)
        if (sparse := config.sparsity_config.get("format", "dense")) != "dense":
            raise unsupported(f"compressed-tensors with {sparse} sparsity")
        if config.transform_config:
            raise unsupported("compressed-tensors with a transform_config")
        self.ignore = config.ignore
        self.rules = {
            target: _rule(parse(group.weights, _Weights), group.format or config.format)
            for group in config.config_groups.values()
            if group.weights
            for target in group.targets
        }
        self.schemes = [rule.scheme for rule in self.rules.values()]

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        rule = self._rule_for(module)
        planned = rule is not None and not any(_names(name, module) for name in self.ignore)
        if not stored.holds(f"{module}.weight_scale", planned):
            return None
        if rule is None:
            raise StartupError(f"{module} is quantised, but no entry of config_groups targets it")
        return read_rows(stored, module, outputs, inputs, rule)

    def _rule_for(self, module: str) -> Rows | None:
        """A name beats a pattern, and a pattern beats the class."""
        targets = sorted(self.rules, key=lambda target: (target.startswith("re:"), target))
        return self.rules.get(next((t for t in targets if _names(t, module)), "Linear"))


def _names(target: str, module: str) -> bool:
    return matches(target[3:], module) if target.startswith("re:") else target == module


def _rule(weights: _Weights, layout: str) -> Rows:
    if layout not in _LAYOUTS:
        raise unsupported(f"compressed-tensors in the {layout} format")
    if (code := _CODES.get((weights.type, weights.num_bits))) is None:
        raise unsupported(f"compressed-tensors with {weights.type}{weights.num_bits} weights")
    group = max(weights.group_size, 0)
    strategy = weights.strategy or ("group" if weights.group_size else "tensor")
    blocks = {
        "tensor": (0, 0),
        "channel": (1, 0),
        "group": (1, group),
        "block": weights.block_structure,
    }
    if strategy not in blocks:
        raise unsupported(f"compressed-tensors with the {strategy} strategy")
    height, width = blocks[strategy]
    if not weights.symmetric and (code == "fp8" or height != 1):
        raise unsupported(f"compressed-tensors with {code} zero points for each {strategy}")
    zeros = None if weights.symmetric else torch.uint8
    return Rows(Scheme(code, width, torch.float16, zeros), height, layout == _PACKED)
