"""The operations of `TorchLora`, through Triton: two launches for each product."""

from torch import Tensor
from triton import cdiv, next_power_of_2

from redshard_kernels.gpu import low_rank
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.lora import RANK_BLOCK, Bank, Tiles, TorchLora, cut_for
from redshard_kernels.types import Gate

_MOST_SPLITS = 32


class TritonLora(TorchLora):
    ops: TritonOps

    def add(self, x: Tensor, bank: Bank, tiles: Tiles, total: Tensor) -> None:
        self._run(x, bank, tiles.table, total, total, bank.sizes, None)

    def gated(self, x: Tensor, bank: Bank, tiles: Tiles, total: Tensor, gate: Gate) -> Tensor:
        half = total.shape[1] // 2
        if bank.sizes not in ((half, half), (2 * half,)):
            return super().gated(x, bank, tiles, total, gate)
        out = total.new_empty(len(x), half)
        self._run(x, bank, tiles.table, total, out, (half,), gate)
        return out

    def _run(
        self,
        x: Tensor,
        bank: Bank,
        tiles: Tensor,
        total: Tensor,
        out: Tensor,
        sizes: tuple[int, ...],
        gate: Gate | None,
    ) -> None:
        cut, (_, modules, rank, inputs) = cut_for(len(x)), bank.a.shape
        depth = max(16, min(cut.depth * 2 // x.itemsize, next_power_of_2(inputs)))
        splits, rows = min(_MOST_SPLITS, next_power_of_2(cdiv(inputs, cut.share))), modules * rank
        columns = cut.columns // 2 if gate else cut.columns
        low = x.new_empty(len(tiles), cut.height, rows, splits)
        shape = {"RANK": rank, "ROWS": rows, "SPLITS": splits, "BLOCK_M": cut.height}
        self.ops.launch(
            low_rank.lora_shrink, (rows // RANK_BLOCK, splits, len(tiles)), x, bank.a, tiles, low,
            K=inputs, BLOCK_K=depth, **shape, num_warps=min(4, cut.height // 8),
            num_stages=cut.stages,
        )  # fmt: skip
        self.ops.launch(
            low_rank.lora_expand, (sum(cdiv(size, columns) for size in sizes), len(tiles)), low,
            bank.b, tiles, total, out, N=total.shape[1], SIZES=sizes, GATE=gate, BLOCK_N=columns,
            **shape, num_warps=cut.warps, num_stages=1,
        )  # fmt: skip
