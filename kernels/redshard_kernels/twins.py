"""Every operation of a step in plain torch: the CPU path, and the truth that kernels must match."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redshard_kernels import paging, twin_inputs, twin_sampling
from redshard_kernels.delta import twin as twin_delta
from redshard_kernels.delta.types import DeltaWeights, Recurrence
from redshard_kernels.experts import TorchExperts
from redshard_kernels.linear import Linear, TorchProducts
from redshard_kernels.rows import Picks, Rows
from redshard_kernels.twin_sampling import Part
from redshard_kernels.types import (
    CLAMPED_LIMIT,
    CLAMPED_SLOPE,
    Gate,
    HeadNorms,
    Inputs,
    LayerCache,
    Norm,
)


class TorchOps:
    """The `project` methods are built from the rest. A subclass may fuse them."""

    def __init__(self, products: TorchProducts | None = None) -> None:
        self.products = products or TorchProducts()
        self.experts = TorchExperts(self)

    def gather_inputs(self, rows: Rows, entries: Tensor, pages: Tensor, out: Inputs) -> None:
        twin_inputs.gather_inputs(rows, entries, pages, out)

    def draft_from_history(self, rows: Rows, picks: Tensor, depths: Tensor) -> None:
        twin_inputs.draft_from_history(rows, picks, depths)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        if x.dtype != norm.weight.dtype:
            return self.rms_norm(x.to(norm.weight.dtype), norm).to(x.dtype)
        return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)

    def norm_add(self, x: Tensor, norm: Norm, residual: Tensor, then: Norm) -> Tensor:
        """Adds `x`, normed, to `residual`, and returns that sum normed by `then`."""
        residual += self.rms_norm(x, norm)
        return self.rms_norm(residual, then)

    def gated_activation(self, x: Tensor, gate: Gate = "silu") -> Tensor:
        a, b = x.chunk(2, dim=-1)
        if gate == "clamped":
            a, b = a.clamp(max=CLAMPED_LIMIT), b.clamp(-CLAMPED_LIMIT, CLAMPED_LIMIT)
            return a * torch.sigmoid(CLAMPED_SLOPE * a) * (b + 1)
        return (F.silu(a) if gate == "silu" else F.gelu(a, approximate="tanh")) * b

    def rope_and_cache(
        self, qkv: Tensor, norms: HeadNorms | None, rope: Tensor, inputs: Inputs, cache: LayerCache
    ) -> Tensor:
        """Rotates queries and keys, stores keys and values, and returns the queries.

        `rope` is float32 (positions, the leading part of a head that turns): cosines, then sines.
        """
        _, kv_heads, _, size = cache.keys.shape
        heads = qkv.view(len(qkv), -1, size)
        turned, values = heads[:, :-kv_heads], heads[:, -kv_heads:]
        if norms:
            queries = self.rms_norm(turned[:, :-kv_heads], norms.query)
            turned = torch.cat([queries, self.rms_norm(turned[:, -kv_heads:], norms.key)], dim=1)
        cos, sin = rope.index_select(0, inputs.positions).unsqueeze(1).chunk(2, dim=-1)
        a, b, rest = turned.float().tensor_split([cos.shape[-1], rope.shape[1]], dim=-1)
        a, b = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
        turned = torch.cat([a, b, rest], dim=-1).to(qkv.dtype)
        paging.store(cache, inputs.slots, turned[:, -kv_heads:], values)
        return turned[:, :-kv_heads]

    def project(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        return self.products.multiply(self.rms_norm(x, norm) if norm else x, linear)

    def project_gated(
        self, x: Tensor, norm: Norm | None, gate_up: Linear, gate: Gate = "silu"
    ) -> Tensor:
        return self.gated_activation(self.project(x, norm, gate_up), gate)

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
        return self.rope_and_cache(self.project(x, norm, qkv), norms, rope, inputs, cache)

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self.products.accumulate(x, linear, residual)

    def delta_net(
        self, projected: Tensor, controls: Tensor, weights: DeltaWeights, step: Recurrence
    ) -> Tensor:
        return twin_delta.delta_net(projected, controls, weights, step)

    def sample(
        self, logits: Tensor, rows: Rows, picks: Picks, out: Tensor, part: Part | None = None
    ) -> None:
        """Draws a token into `out` for each row in `picks`, and appends it to that row.

        While that token is the row's next draft, it draws again from the next line. It takes back
        the other drafts, whose lines get UNDRAWN. Logits that hold NaN or infinity give -1.
        """
        twin_sampling.sample(logits, rows, picks, out, part)

    def score(self, logits: Tensor, tokens: Tensor, tops: Tensor, out: Tensor) -> None:
        """Writes each token's logprob, its rank, the `tops` likeliest ids, and their logprobs.

        The last two share the rest of an int32 row equally. A negative top skips its row.
        """
        twin_sampling.score(logits, tokens, tops, out)
