"""Makes, writes and reads the paged cache in plain torch, in the model's dtype or in 8 bits."""

import torch
from torch import Tensor

from redshard_kernels.types import PAGE_SIZE, Heads, LayerCache


def empty_caches(
    layers: int, pages: int, heads: Heads, like: Tensor, int8: bool
) -> list[LayerCache]:
    shape = (layers, 2, pages, heads.kv, PAGE_SIZE)
    if not int8:
        return [LayerCache(*layer) for layer in like.new_empty(*shape, heads.size)]
    keys = like.new_empty(layers, *shape[2:], heads.size, dtype=torch.int8)
    # A matrix unit can transpose 16-bit operands as it loads them, but not bytes.
    values = keys.new_empty(layers, pages, heads.kv, heads.size, PAGE_SIZE).mT
    scales = like.new_empty(shape, dtype=torch.bfloat16)
    return [LayerCache(k, v, *both) for k, v, both in zip(keys, values, scales, strict=True)]


def head_bytes(size: int, dtype: torch.dtype, int8: bool) -> int:
    """Of one token's key in one head, or of its value."""
    return size + torch.bfloat16.itemsize if int8 else size * dtype.itemsize


def store(cache: LayerCache, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Each is (tokens, KV heads, head size)."""
    slots = slots.long()
    where = slots // PAGE_SIZE, slots % PAGE_SIZE
    for (half, scales), x in zip(_halves(cache), (keys, values), strict=True):
        if scales is not None:
            # With a margin for its own rounding, so that no code overflows.
            scale = (x.abs().amax(dim=2).float() * (1.008 / 127)).clamp(min=1e-30).bfloat16()
            x = (x.float() / scale[..., None]).round().to(torch.int8)
            scales.transpose(1, 2).index_put_(where, scale)
        half.transpose(1, 2).index_put_(where, x)


def read(cache: LayerCache, rows: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Keys and values, at these indices into a cache viewed as (-1, head size)."""
    both, flat = [], rows.flatten()
    for half, scales in _halves(cache):
        if scales is None:
            x = half.view(-1, half.shape[-1]).index_select(0, flat)
        else:
            x = half.flatten(0, 1)[flat // PAGE_SIZE, flat % PAGE_SIZE].to(dtype)
            x *= scales.view(-1, 1).index_select(0, flat)
        both.append(x.reshape(*rows.shape, -1))
    return both


def _halves(cache: LayerCache) -> list[tuple[Tensor, Tensor | None]]:
    return [(cache.keys, cache.key_scales), (cache.values, cache.value_scales)]
