"""Tries a loaded model: whether packing changes its results, and whether a graph can hold it."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from redshard_kernels.attention.base import Layout
from redshard_kernels.attention.twin import TorchAttention
from redshard_kernels.types import PAGE_SIZE, Inputs, LayerCache
from redshard_server.models.base import ForwardBatch, LayerStep
from redshard_server.models.generic.interface import Unsuitable
from redshard_server.models.generic.model import TransformersModel

_ROWS = 3
_CHUNKS = (2, 1, 5)
"""The tokens of each row in each step. They fit in one page."""
_TOLERANCE = 1e-3
_HALVES = (torch.float16, torch.bfloat16)


class _InFloat32(TorchFunctionMode):
    """Widens each operand as it is used. In 16 bits, rounding would hide a small mistake."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype in _HALVES else value

        return func(*tree_map(widen, args), **tree_map(widen, kwargs or {}))


def probe_tokens(vocab: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(vocab, (_ROWS, sum(_CHUNKS)), generator=generator).to(device)


@torch.no_grad()
def plain_logits(network: torch.nn.Module, tokens: Tensor) -> Tensor:
    with _InFloat32():
        logits: Tensor = network(input_ids=tokens, use_cache=False).logits
    return logits


@torch.no_grad()
def check_packing(model: TransformersModel, tokens: Tensor, expected: Tensor) -> None:
    """Runs the rows side by side, a few tokens at a time, as the scheduler would."""
    shape = (len(model.windows), 2, _ROWS, model.heads.kv, PAGE_SIZE, model.heads.size)
    caches = [LayerCache(*layer) for layer in torch.zeros(shape, device=model.device)]
    parts, start = [], 0
    for chunk in tokens.split(_CHUNKS, dim=1):
        x = torch.zeros(chunk.numel(), model.config.hidden, device=model.device)
        with _InFloat32():
            model.forward(_batch(model, caches, chunk, start), x)
        parts.append(x.view(*chunk.shape, -1))
        start += chunk.shape[1]
    with _InFloat32():
        logits = model.logits(torch.cat(parts, dim=1).flatten(0, 1)).view_as(expected)
    # A fault shows in every row. One row may have a near tie among experts that went the other way.
    error = float(((logits - expected).std(2) / expected.std(2)).amax(1).min())
    if not error < _TOLERANCE:
        raise Unsuitable(
            f"its logits change by {error:.1%} when requests share a step and come in chunks, so "
            "it keeps state outside attention, ignores position_ids or is not causal"
        )


@torch.no_grad()
def waits_for_device(model: TransformersModel) -> bool:
    """Whether the host reads from the GPU during a step, which a graph cannot hold."""
    shape = (2, 1, model.heads.kv, PAGE_SIZE, model.heads.size)
    cache = LayerCache(*torch.zeros(shape, dtype=model.dtype, device=model.device))
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        for count in (1, 256):
            zeros = torch.zeros(count, dtype=torch.int32, device=model.device)
            layer = LayerStep(Inputs(zeros, zeros, zeros), cache, lambda q, _: q.flatten(1))
            x = cache.keys.new_zeros(count, model.config.hidden)
            model.forward(ForwardBatch(zeros, zeros, [layer] * len(model.windows)), x)
            model.logits(x)
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _batch(
    model: TransformersModel, caches: list[LayerCache], chunk: Tensor, start: int
) -> ForwardBatch:
    """Row `i` has page `i`."""
    count, rows = chunk.shape[1], np.arange(_ROWS, dtype=np.int32)
    starts, counts = np.full_like(rows, start), np.full_like(rows, count)
    pages = torch.arange(_ROWS, device=model.device)[:, None]
    slots = (pages * PAGE_SIZE + torch.arange(start, start + count, device=model.device)).flatten()
    inputs = Inputs(chunk.flatten(), slots % PAGE_SIZE, slots)

    def layer(cache: LayerCache, window: int) -> LayerStep:
        layout = Layout(rows, starts, counts, chunk.numel(), window=window)
        attend = TorchAttention(model.heads).prepare(layout).bind([], inputs.positions, pages)
        return LayerStep(inputs, cache, lambda queries, softmax: attend(queries, cache, softmax))

    return ForwardBatch(inputs.tokens, inputs.positions, list(map(layer, caches, model.windows)))
