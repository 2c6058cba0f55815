"""Compares a backend with the twin on the device, on a step that takes all its paths."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from redshard_kernels import paging
from redshard_kernels.attention.base import Attention, Layout
from redshard_kernels.attention.twin import TorchAttention
from redshard_kernels.types import PAGE_SIZE, Heads, LayerCache, Softmax

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def attention_error(
    backend: Attention,
    heads: Heads,
    dtype: torch.dtype,
    device: torch.device,
    window: int,
    entries: Sequence[tuple[int, int]] | None = None,
    shared: Sequence[tuple[int, int, int]] = (),
    padding: int = 0,
    plain: bool = True,
    slack: int = 0,
    int8: bool = False,
) -> float:
    """The worst token's relative error, over entries of (cached tokens, new tokens).

    Pages are shuffled, and every slot that holds no visible key is NaN. Unless `plain`, there are
    sinks and a soft cap.
    """
    if entries is None:
        entries = [(70, 1), (64, 9), (0, 37), (window + 45, 130), (window + 700, 1), (0, 1)]
        shared = [(0, 2, 64)]
    starts, counts = np.array(entries, np.int32).T
    rows = np.arange(len(entries), dtype=np.int32)[::-1].copy()
    layout = Layout(rows, starts, counts, int(counts.sum()) + padding, shared, window)
    generator = torch.Generator(device).manual_seed(0)

    needed = (-(-(starts + counts) // PAGE_SIZE)).tolist()
    order = torch.randperm(sum(needed), generator=generator, device=device).int() + 1
    pages = order.new_zeros(len(entries), -(-max(needed) // 16) * 16)
    for row, own in zip(rows, order.split(needed), strict=True):
        pages[row, : len(own)] = own
    for first, stop, length in shared:
        pages[rows[first:stop].tolist(), : length // PAGE_SIZE] = pages[
            rows[first], : length // PAGE_SIZE
        ].clone()
    shape = (2, sum(needed) + 1, heads.kv, PAGE_SIZE, heads.size)
    both = torch.randn(shape, generator=generator, device=device).to(dtype)
    for row, length in zip(rows, (starts + counts).tolist(), strict=True):
        last, used = divmod(length - 1, PAGE_SIZE)
        both[:, int(pages[row, last]), :, used + 1 :] = torch.nan
    both[:, 0] = torch.nan
    for row, oldest in zip(rows, layout.oldest.tolist(), strict=True):
        pages[row, : oldest // PAGE_SIZE] = 0
    sinks = 2 + 2 * torch.randn(heads.query, generator=generator, device=device).to(dtype)
    softmax = Softmax() if plain else Softmax(1.5 * heads.size**-0.5, 3.0, sinks)
    shape_q = (layout.tokens, heads.query, heads.size)
    queries = torch.randn(shape_q, generator=generator, device=device).to(dtype)
    places = [np.arange(start, start + count) for start, count in entries] + [np.zeros(padding)]
    positions = torch.from_numpy(np.concatenate(places)).to(device, torch.int32)

    def cache_in(precision: torch.dtype) -> LayerCache:
        if not int8:
            return LayerCache(*both.to(precision))
        (cache,) = paging.empty_caches(1, both.shape[1], heads, both, int8)
        halves = both.transpose(2, 3).flatten(1, 2)
        paging.store(cache, torch.arange(halves.shape[1], device=device), *halves)
        return cache

    def run(attention: Attention, precision: torch.dtype) -> torch.Tensor:
        tables, bind = attention.prepare(replace(layout, starts=starts + slack, slack=slack))
        attend = bind([torch.from_numpy(table).to(device) for table in tables], positions, pages)
        out = attend(queries.to(precision), cache_in(precision), softmax)
        return out[: layout.tokens - padding].float()

    expected = run(TorchAttention(heads), torch.float32)
    errors = (run(backend, dtype) - expected).norm(dim=1) / expected.norm(dim=1)
    return float(errors.nan_to_num(torch.inf).max())
