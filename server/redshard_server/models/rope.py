"""The table of rotary angles, under each supported scaling."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from redshard_router.settings import StartupError
from redshard_server.models.config_file import SLIDING, ConfigFile
from redshard_server.models.families import Unsupported


def _llama3(frequency: Tensor, rope: dict[str, Any]) -> Tensor:
    """Slows the long wavelengths, leaves the short ones, and blends in between."""
    turns = rope["original_max_position_embeddings"] / (2 * math.pi / frequency)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    scaled: Tensor = (1 - kept) * frequency / rope["factor"] + kept * frequency
    return scaled


def _yarn(frequency: Tensor, rope: dict[str, Any]) -> Tensor:
    """The same idea, blended by place in the head, between two counts of turns."""
    context, size = rope["original_max_position_embeddings"], 2 * len(frequency)
    first, last = (
        size / 2 * math.log(context / (2 * math.pi * turns), rope["rope_theta"])
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    slowed = ((torch.arange(len(frequency)) - first) / (last - first or 1e-3)).clamp(0, 1)
    return frequency.lerp(frequency / rope["factor"], slowed)


def _yarn_gain(rope: dict[str, Any]) -> float:
    """Sharpens attention, to make up for the longer context."""
    growth = 0.1 * math.log(max(1, rope["factor"]))
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth


def _long_gain(rope: dict[str, Any]) -> float:
    return math.sqrt(1 + math.log(max(1, rope["factor"]), rope["original_max_position_embeddings"]))


def _divided(frequency: Tensor, divisors: list[float]) -> Tensor:
    if len(divisors) != len(frequency):
        raise StartupError(f"RoPE has {len(frequency)} frequencies, but {len(divisors)} factors")
    return frequency / torch.tensor(divisors)


_GAINS = {"yarn": _yarn_gain, "longrope": _long_gain}
SCALINGS: dict[str, Callable[[Tensor, dict[str, Any]], Tensor]] = {
    "default": lambda frequency, rope: frequency,
    "linear": lambda frequency, rope: frequency / rope["factor"],
    "divided": lambda frequency, rope: _divided(frequency, rope["divisors"]),  # as in GGUF
    "llama3": _llama3,
    "longrope": lambda frequency, rope: _divided(frequency, rope["short_factor"]),
    "yarn": _yarn,
}


def read_rope(file: ConfigFile, kind: str) -> dict[str, Any]:
    """The parameters for one type of layer, in the new spelling and with none left implied."""
    given, theta = file.rope_scaling or file.rope_parameters or {}, file.rope_theta
    if file.rope_local_base_freq:  # `rope_scaling` then speaks of the full layers alone
        given = (file.rope_parameters or {}).get(kind) or {}
        if kind == SLIDING:
            theta = file.rope_local_base_freq
        else:
            given = given | (file.rope_scaling or {})
    if any(isinstance(value, dict) for value in given.values()):
        raise Unsupported("RoPE parameters for each layer type are not supported in this family")
    rope = {
        "rope_type": given.get("type") or "default",
        "rope_theta": theta,
        "partial_rotary_factor": file.partial_rotary_factor,
        "original_max_position_embeddings": file.max_position_embeddings,
        **{key: value for key, value in given.items() if value is not None},
    }
    if "long_factor" in rope and rope["rope_type"] in ("longrope", "su", "yarn"):  # its old names
        original = file.original_max_position_embeddings or rope["original_max_position_embeddings"]
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        rope.setdefault("factor", file.max_position_embeddings / original)
    if (name := rope["rope_type"]) not in SCALINGS:
        raise Unsupported(f"RoPE type {name!r} is not supported; these are: {', '.join(SCALINGS)}")
    try:
        for own in (rope, _stretched(rope)) if name == "longrope" else (rope,):
            if not _frequencies(own, file.heads[2]).isfinite().all():
                raise ValueError("a frequency is not finite")
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}, which RoPE type {name!r} needs") from error
    except (TypeError, ValueError) as error:
        raise StartupError(f"config.json has unusable RoPE parameters: {given}") from error
    return rope


def _frequencies(rope: dict[str, Any], size: int) -> Tensor:
    turned = int(size * (rope["partial_rotary_factor"] or 1))
    plain = 1 / rope["rope_theta"] ** (torch.arange(0, turned, 2).float() / turned)
    return SCALINGS[rope["rope_type"]](plain, rope)


def rope_switch(rope: dict[str, Any], length: int) -> int:
    """The longest sequence that has the short factors, if any within `length` is longer, or 0."""
    if rope.get("rope_type") != "longrope":
        return 0
    original: int = rope["original_max_position_embeddings"]
    return original if original < length else 0


def rope_table(rope: dict[str, Any], size: int, length: int, device: torch.device) -> Tensor:
    """float32 (length, the part of a head that turns): cosines, then sines.

    With a `rope_switch`, that many rows for short sequences come first.
    """
    parts = [(length, rope)]
    if switch := rope_switch(rope, length):
        parts = [(switch, rope), (length, _stretched(rope))]
    if device.type == "meta":  # any arithmetic there imports torch's compiler, which takes a second
        rows = sum(count for count, _ in parts)
        return torch.empty(rows, 2 * len(_frequencies(rope, size)), device=device)
    angles = torch.cat([
        torch.arange(count, device=device).float()[:, None] * _frequencies(own, size).to(device)
        for count, own in parts
    ])  # fmt: skip
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    gain = _GAINS.get(rope["rope_type"])
    return table * (rope.get("attention_factor") or gain(rope)) if gain else table


def _stretched(rope: dict[str, Any]) -> dict[str, Any]:
    return rope | {"short_factor": rope["long_factor"]}
