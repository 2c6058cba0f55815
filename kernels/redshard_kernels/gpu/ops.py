"""The operations of `TorchOps`, through Triton."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from redshard_kernels.delta.types import DeltaWeights, Recurrence
from redshard_kernels.gpu import delta, inputs, pointwise, sampling, scoring
from redshard_kernels.gpu.experts import TritonExperts
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.products import TritonProducts
from redshard_kernels.linear import Linear
from redshard_kernels.rows import Picks, Rows
from redshard_kernels.tuning import Product, Tuning
from redshard_kernels.twin_sampling import Part
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import PAGE_SIZE, Gate, HeadNorms, Inputs, LayerCache, Norm

_SCORE_LANES = 4096


class TritonOps(TorchOps):
    products: TritonProducts

    def __init__(self, tuning: Tuning, launch: Launcher) -> None:
        super().__init__(TritonProducts(tuning, launch))
        self.launch, self.experts = launch, TritonExperts(self)

    def gather_inputs(self, rows: Rows, entries: Tensor, pages: Tensor, out: Inputs) -> None:
        inputs.gather(self.launch, rows, entries, pages, out)

    def draft_from_history(self, rows: Rows, picks: Tensor, depths: Tensor) -> None:
        inputs.draft(self.launch, rows, picks, depths)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        self._by_token(pointwise.rms_norm, x, norm.weight, out := torch.empty_like(x), norm.eps)
        return out

    def norm_add(self, x: Tensor, norm: Norm, residual: Tensor, then: Norm) -> Tensor:
        self._by_token(pointwise.norm_add, x, *norm, residual, *then, out := torch.empty_like(x))
        return out

    def gated_activation(self, x: Tensor, gate: Gate = "silu") -> Tensor:
        out = x.new_empty(len(x), width := x.shape[1] // 2)
        grid = (len(x) * cdiv(width, 2048),)
        self.launch(pointwise.gated_activation, grid, x, out, GATE=gate, WIDTH=width, BLOCK=2048)
        return out

    def rope_and_cache(
        self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, inputs: Inputs, cache: LayerCache
    ) -> Tensor:
        _, kv_heads, _, size = cache.keys.shape
        total, half = qkv.shape[1] // size, next_power_of_2(size // 2)
        heads = min(16, max(1, 512 // half))
        queries = qkv.new_empty(len(qkv), total - 2 * kv_heads, size)
        gains = (
            (norms.query.weight, norms.key.weight, norms.key.eps) if norms else (None, None, 0.0)
        )
        self.launch(
            pointwise.rope_and_cache, (len(qkv), cdiv(total, heads)), qkv, *gains, rope,
            inputs.positions, inputs.slots, queries, *cache,
            HEADS=queries.shape[1], KV_HEADS=kv_heads, SIZE=size, PAGE=PAGE_SIZE,
            UNTURNED=size - rope.shape[1], BLOCK_HEADS=heads, BLOCK_HALF=half,
        )  # fmt: skip
        return queries

    def project(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        if not (product := self.products.choose(len(x), linear)):
            return super().project(x, norm, linear)
        out = x.new_empty(len(x), linear.outputs)
        return self._fused(product, x, norm, linear, out, THEN="store")

    def project_gated(
        self, x: Tensor, norm: Norm | None, gate_up: Linear, gate: Gate = "silu"
    ) -> Tensor:
        if not (product := self.products.choose(len(x), gate_up)):
            return super().project_gated(x, norm, gate_up, gate)
        out = x.new_empty(len(x), gate_up.outputs // 2)
        return self._fused(product, x, norm, gate_up, out, THEN=gate)

    def project_qkv(
        self,
        x: Tensor,
        norm: Norm | None,
        qkv: Linear,
        norms: HeadNorms | None,
        rope: Tensor,
        inputs: Inputs,
        cache: LayerCache,
    ) -> Tensor:
        _, kv_heads, _, size = cache.keys.shape
        # A block of the product has only pairs that lie half a head apart, and not the whole head.
        whole_heads = norms or rope.shape[1] < size or cache.key_scales is not None
        if whole_heads or not (product := self.products.choose(len(x), qkv)):
            return super().project_qkv(x, norm, qkv, norms, rope, inputs, cache)
        queries = x.new_empty(len(x), qkv.outputs // size - 2 * kv_heads, size)
        return self._fused(
            product, x, norm, qkv, queries, THEN="rope", rope=rope, positions=inputs.positions,
            slots=inputs.slots, keys=cache.keys, values=cache.values,
            KV_HEADS=kv_heads, SIZE=size, PAGE=PAGE_SIZE,
        )  # fmt: skip

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        if product := self.products.choose(len(x), linear):
            self._fused(product, x, None, linear, residual, THEN="add")
        else:
            super().project_add(x, linear, residual)

    def delta_net(
        self, projected: Tensor, controls: Tensor, weights: DeltaWeights, step: Recurrence
    ) -> Tensor:
        chunks = self.products.tuning.delta
        return delta.delta_net(self.launch, chunks, projected, controls, weights, step)

    def sample(
        self, logits: Tensor, rows: Rows, picks: Picks, out: Tensor, part: Part | None = None
    ) -> None:
        sampling.sample(self.launch, logits, rows, picks, out, part)

    def score(self, logits: Tensor, tokens: Tensor, tops: Tensor, out: Tensor) -> None:
        count, vocab = logits.shape
        self.launch(
            scoring.score_tokens, (count,), logits, logits.stride(0), tokens, tops, out,
            VOCAB=vocab, MOST=out.shape[1] // 2 - 1, LANES=_SCORE_LANES,
            BLOCK_DEPTH=next_power_of_2(cdiv(vocab, _SCORE_LANES)), num_warps=8,
        )  # fmt: skip

    def _by_token(self, kernel: Any, x: Tensor, *args: Any) -> None:
        block = next_power_of_2(x.shape[1])
        warps = 8 if block >= 4096 else 4
        self.launch(kernel, (len(x),), x, *args, WIDTH=x.shape[1], BLOCK=block, num_warps=warps)

    def _fused(
        self, how: Product, x: Tensor, norm: Norm | None, linear: Linear, out: Tensor, **then: Any
    ) -> Tensor:
        if norm and how.tokens > 1:  # every program would repeat it, at more than a launch's cost
            x, norm = self.rms_norm(x, norm), None
        self.products.fused(how, x, norm, linear, out, **then)
        return out
