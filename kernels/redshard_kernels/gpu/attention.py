"""The attention backend that runs on any GPU: our Triton kernel over tiles."""

import math
from collections import defaultdict
from functools import partial

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from redshard_kernels.attention.base import Attend, Ints, Layout, Prepared
from redshard_kernels.attention.tiles import SteadyTiler, TileKind, Tiler
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.paged_attention import attend_tiles, merge_parts
from redshard_kernels.tuning import Tuning
from redshard_kernels.types import PAGE_SIZE, Heads, LayerCache, Softmax

_LOG2_E = math.log2(math.e)
SHORTEST_RANGES = (32, 256)
"""Below this many keys, a narrow or a wide tile spends its time starting and storing."""


class TritonAttention:
    def __init__(
        self,
        heads: Heads,
        dtype: torch.dtype,
        max_entries: int,
        tuning: Tuning,
        processors: int,
        launch: Launcher,
        device: torch.device,
    ) -> None:
        self.heads, self.launch = heads, launch
        self.block_size = max(16, next_power_of_2(heads.size))
        self.sweeps = [
            sweep._replace(lanes=max(sweep.lanes, next_power_of_2(heads.group)))
            for sweep in tuning.sweeps(self.block_size * dtype.itemsize)
        ]
        narrow, wide = (
            TileKind(
                sweep.lanes // heads.group, max(1, processors * sweep.waves // heads.kv), shortest
            )
            for sweep, shortest in zip(self.sweeps, SHORTEST_RANGES, strict=True)
        )
        self.tiler = Tiler(narrow, wide, max_entries)
        self._steady = defaultdict[int, SteadyTiler](lambda: SteadyTiler(self.tiler))
        self.partial = torch.empty(self.tiler.slots, heads.query, heads.size, device=device)
        self.partial_lse = torch.empty(self.tiler.slots, heads.query, device=device)

    def prepare(self, layout: Layout, wanted: Ints | None = None) -> Prepared:
        steady = self._steady[layout.window]
        tables = steady.cut(layout) if wanted is None else self.tiler.cut(layout, wanted)
        return Prepared(tables, partial(self._bind, layout.window))

    def blanks(self, tokens: int, window: int) -> list[Prepared]:
        narrow_only = [False] if tokens <= self.tiler.max_entries else []
        mixes = narrow_only + [True] * (tokens > 1)
        bind = partial(self._bind, window)
        return [Prepared(self.tiler.blank(tokens, any_wide), bind) for any_wide in mixes]

    def _bind(self, window: int, tables: list[Tensor], positions: Tensor, pages: Tensor) -> Attend:
        *tile_tables, places = tables
        heads, workspace = self.heads, (self.partial, self.partial_lse)
        shape = {"HEADS": heads.query, "SIZE": heads.size, "BLOCK_SIZE": self.block_size}

        def attend(queries: Tensor, cache: LayerCache, softmax: Softmax) -> Tensor:
            scale = (softmax.scale or heads.size**-0.5) * _LOG2_E
            out = queries.new_empty(len(queries), heads.query * heads.size)
            for tiles, sweep in zip(tile_tables, self.sweeps, strict=True):
                if len(tiles):
                    self.launch(
                        attend_tiles, (len(tiles) * heads.kv,), queries, *cache, out, *workspace,
                        tiles, places, positions, pages, pages.stride(0), softmax.sinks,
                        SCALE=scale, CAP=softmax.cap * _LOG2_E, WINDOW=window,
                        KV_HEADS=heads.kv, PAGE=PAGE_SIZE, BLOCK_M=sweep.lanes, BLOCK_N=sweep.keys,
                        **shape, num_warps=sweep.warps, num_stages=sweep.stages,
                    )  # fmt: skip
            # Few tokens are split into many parts, and many tokens into few.
            parts, together = (32, 1) if len(queries) <= 16 else (4, 8)
            self.launch(
                merge_parts, (len(queries), cdiv(heads.query, together)), *workspace, places, out,
                BLOCK_PARTS=parts, BLOCK_HEADS=together, **shape, num_stages=1,
            )  # fmt: skip
            return out

        return attend
