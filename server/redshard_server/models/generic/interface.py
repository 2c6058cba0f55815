"""Transformers' attention interface: what a model passes through it, and how to take it over."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from redshard_kernels.types import Softmax


class Unsuitable(Exception):
    """Why a model cannot run on a paged cache, as a clause."""


def use_attention(network: nn.Module, name: str) -> None:
    """Unlike `set_attn_implementation`, this does not judge a model by its source text."""
    for module in network.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


def softmax(query: Tensor, options: dict[str, Any]) -> Softmax:
    scale, sinks = options.get("scaling"), options.get("s_aux")
    return Softmax(
        query.shape[-1] ** -0.5 if scale is None else float(scale),
        options.get("softcap") or 0.0,
        sinks,
    )
