"""Learns what a model asks of attention by running it without weights.

Configs spell heads and windows in dozens of ways, but every model passes them to the interface.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from redshard_kernels.types import Heads
from redshard_server.models.generic.interface import Unsuitable, softmax, use_attention

_NAME = "redshard_survey"
_TOKENS = 3
_OUTSIDE = "it mixes tokens outside Transformers' attention interface"


class Survey(NamedTuple):
    heads: Heads
    """Of the largest size that any layer has. Smaller heads are padded with zeros."""
    windows: tuple[int, ...]
    """One for each call of the interface, in order."""
    plain_softmax: bool
    body: str
    """The submodule that takes tokens to hidden states. The rest of the model is its head."""
    output: Callable[..., Any]
    """The class of the body's result."""
    hidden: int
    vocab: int


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask, so that it can be asked about positions far beyond the survey's."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    window: int | None


def _mask(mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


def survey(network: PreTrainedModel, length: int) -> Survey:
    """`network` is on the meta device. Its context has this `length`."""
    with suppress(RuntimeError):  # code that branches on values needs some
        return _survey(network, length)
    largest = max(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))
    zeros = torch.zeros(largest, dtype=torch.uint8)
    # All share that one buffer, so that a large model needs little memory.
    network._apply(lambda t: zeros[: t.nbytes].view(t.dtype).view(t.shape))  # type: ignore[no-untyped-call]
    return _survey(network, length)


@torch.no_grad()
def _survey(network: PreTrainedModel, length: int) -> Survey:
    layers: list[tuple[Heads, int, bool]] = []
    finished: list[tuple[str, Any]] = []

    def attend(
        _: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        if query.shape[::2] != (1, _TOKENS) or key.shape[::2] != (1, _TOKENS):
            raise Unsuitable("its attention has other than one query and one key for each token")
        if options.get("position_bias") is not None:
            raise Unsuitable("it adds a bias to its attention scores")
        heads = Heads(query.shape[1], key.shape[1], max(key.shape[3], value.shape[3]))
        how = softmax(query, options)
        window = _window(attention_mask, options.get("sliding_window") or 0, length)
        layers.append((heads, window if window < length else 0, not how.cap and how.sinks is None))
        return query.new_zeros(1, _TOKENS, heads.query, value.shape[3]), None

    AttentionInterface.register(_NAME, attend)
    AttentionMaskInterface.register(_NAME, _mask)
    use_attention(network, _NAME)
    for name, module in network.named_modules():
        if name and isinstance(module, PreTrainedModel):
            module.register_forward_hook(lambda _, __, out, n=name: finished.append((n, out)))
    tokens = torch.ones(1, _TOKENS, dtype=torch.long, device=network.device)
    try:
        logits = network(input_ids=tokens, attention_mask=tokens, use_cache=False).logits
    except (AttributeError, TypeError) as error:
        if _Mask.__name__ in str(error):  # it took that for a tensor
            raise Unsuitable(_OUTSIDE) from error
        raise

    if not layers:
        raise Unsuitable(_OUTSIDE)
    if not finished:
        raise Unsuitable("its head cannot be run apart from its layers")
    heads, windows, plain = zip(*layers, strict=True)
    if len({layer[:2] for layer in heads}) > 1:
        raise Unsuitable("its layers have unequal numbers of attention heads")
    body, output = finished[-1]
    hidden = output.last_hidden_state.shape[-1]
    return Survey(max(heads), windows, all(plain), body, type(output), hidden, logits.shape[-1])


def _window(mask: Any, stated: int, length: int) -> int:
    if mask is None:
        return stated
    if not isinstance(mask, _Mask):
        raise Unsuitable("it makes an attention mask of its own")
    keys, zero = torch.arange(length), torch.tensor(0)
    try:
        window = int(mask.sees(zero, zero, keys[-1], keys).sum())
    except (IndexError, RuntimeError):  # it looks up which of the survey's tokens are images
        return mask.window or 0
    for query in keys[[0, length // 2, -2, -1]]:
        expected = (keys <= query) & (keys > query - window)
        if not torch.equal(mask.sees(zero, zero, query, keys), expected):
            raise Unsuitable("its attention is neither causal nor a sliding window")
    return window
