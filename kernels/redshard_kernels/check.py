"""Compares each operation with its twin on the device. attention/check.py does so for attention.

Each `*_error` gives the worst difference as a share of the largest value, for `TOLERANCE` to judge.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from redshard_kernels import rows as words
from redshard_kernels.experts import Mixture
from redshard_kernels.linear import Linear
from redshard_kernels.rows import Picks, Rows
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import PAGE_SIZE, Gate, HeadNorms, Inputs, LayerCache, Norm

_VOCAB = 9001


class Comparison:
    width = 328  # not a multiple of any block

    def __init__(self, ops: TorchOps, dtype: torch.dtype, device: torch.device) -> None:
        self.ops, self.dtype, self.device = ops, dtype, device
        self._generator = torch.Generator().manual_seed(0)

    def norm_error(self) -> float:
        rand, precise = (
            partial(self._rand, 5, self.width),
            Norm(self._rand(self.width).float(), 1e-5),
        )
        return max(
            *(self._error("rms_norm", rand(scale=scale), self._norm()) for scale in (300, 0.003)),
            self._error("norm_add", rand(), precise, rand(), self._norm()),
        )

    def activation_error(self) -> float:
        x = self._rand(3, 2 * 2100, scale=4)
        return max(self._error("gated_activation", x, gate) for gate in get_args(Gate))

    def product_error(self, count: int) -> float:
        rand, norm = self._rand, self._norm(scale=3)
        linear = partial(self._linear, bias=count != 1)
        return max(
            self._error("project", rand(count, self.width, scale=1e4), norm, linear(51)),
            self._error("project_gated", rand(count, self.width), norm, linear(2 * 37)),
            self._error("project_add", rand(count, self.width), linear(51), rand(count, 51)),
        )

    def qkv_error(self, count: int, head_norms: bool) -> float:
        """With RoPE, of whole heads and of a part, and the write to the cache."""
        return max(self._qkv_error(count, head_norms, turned) for turned in (24, 18))

    def _qkv_error(self, count: int, head_norms: bool, turned: int) -> float:
        size, pages = 24, count // PAGE_SIZE + 3
        positions, slots = (
            torch.randperm(pages * PAGE_SIZE, generator=self._generator)[:count]
            .to(self.device)
            .int()
            for _ in range(2)
        )
        return self._error(
            "project_qkv",
            self._rand(count, self.width),
            self._norm(),
            self._linear((6 + 2 * 2) * size, bias=not head_norms),
            HeadNorms(self._norm(size), self._norm(size)) if head_norms else None,
            self._rand(pages * PAGE_SIZE, turned).float(),
            Inputs(positions, positions, slots),
            LayerCache(*self._rand(2, pages, 2, PAGE_SIZE, size)),
        )

    def experts_error(self, count: int) -> float:
        """Five experts, of which one is always chosen and one never."""
        rand, linear = self._rand, partial(self._linear, bias=count % 2 == 1)
        # The router copies the first columns, which are too far apart for rounding to reorder.
        x, norm = rand(count, self.width), self._norm()
        x[:, :5], norm.weight[:5] = rand(count, 5).argsort(1), 1
        x[:, 1], x[:, 3] = 5, -1
        router = Linear(torch.eye(5, self.width).to(x))
        mixture = Mixture(router, linear(5 * 2 * 9), linear(5 * 19), 3, count % 2 == 1, "clamped")

        def run(ops: TorchOps, x: Tensor, norm: Norm, mixture: Mixture, *add: Tensor) -> object:
            gated, routes = ops.experts.gated(x, norm, mixture)
            ops.experts.add(add[0], routes, mixture, add[1])
            return gated, routes.experts, routes.shares

        return self._error(run, x, norm, mixture, rand(3 * count, self.width), rand(count, 19))

    def inputs_error(self) -> float:
        entries = [[2, 0, 1, -2], [0, 1, 600, -1], [3, 601, 5, 35], [0, 0, 0, 0], [0, 606, 0, 0]]

        def run(ops: TorchOps) -> list[Tensor]:
            rows = Rows(4, 800, 10, self.device, groups=2)
            rows.matrix.random_(1, 100, generator=torch.Generator(self.device).manual_seed(0))
            rows.computed[:, 0] = rows.matrix.new_tensor([19, 0, 32, 45])
            out, pages = rows.matrix.new_full((4, 640), -1), 200 + rows.tokens[:2, :45]
            ops.gather_inputs(rows, out.new_tensor(entries), pages, Inputs(out[0], out[1], out[2:]))
            return [out, rows.matrix]

        return worst_error(run(self.ops), run(TorchOps()))

    def drafts_error(self) -> float:
        def run(ops: TorchOps) -> list[Tensor]:
            rows = Rows(4, 2400, 10, self.device)
            rows.tokens.random_(0, 3, generator=torch.Generator(self.device).manual_seed(0))
            rows.computed[:, 0] = rows.matrix.new_tensor([2300, 1, 40, 9])
            tables = [[0, 1, 2, 3, -1], [7, 3, 15, 0, 0]]
            ops.draft_from_history(rows, *(rows.matrix.new_tensor(table) for table in tables))
            return [rows.matrix]

        return worst_error(run(self.ops), run(TorchOps()))

    def sampling_error(self) -> float:
        """A greedy row, one with a temperature alone, and one for each filter."""
        settings = [(0, 1, 0, 0), (0.7, 1, 0, 0), (1, 0.6, 0, 0), (1, 1, 0.1, 0), (1.3, 1, 0, 7)]
        logits = self._rand(len(settings), _VOCAB, scale=2)

        def run(ops: TorchOps) -> list[Tensor]:
            rows = Rows(len(settings), 16, _VOCAB, self.device)
            floats = [words.TEMPERATURE, words.TOP_P, words.MIN_P, words.REPETITION]
            values = torch.tensor([[*row[:3], 1.0] for row in settings], device=self.device)
            rows.settings[:, floats] = values.view(torch.int32)
            picks = rows.matrix.new_tensor(range(len(settings)))
            rows.settings[:, words.TOP_K] = picks.new_tensor([row[3] for row in settings])
            rows.settings[:, words.SEED_LOW] = picks
            out = torch.full_like(picks, -7)
            ops.sample(logits, rows, Picks.plain(picks), out)
            return [out, rows.matrix]

        return worst_error(run(self.ops), run(TorchOps()))

    def scoring_error(self) -> float:
        logits, top = self._rand(3, _VOCAB, scale=4), 20
        tokens = torch.tensor([1, 25, _VOCAB - 1], dtype=torch.int32, device=self.device)

        def run(ops: TorchOps) -> list[Tensor]:
            out = tokens.new_zeros(3, 2 + 2 * top)
            ops.score(logits, tokens, torch.full_like(tokens, top), out)
            own, rank, ids, best = out.split([1, 1, top, top], dim=1)
            # Equal logits may come in any order, so ids are compared by what they point to.
            pointed = logits.gather(1, ids.long().clamp(0, _VOCAB - 1))
            return [own.view(torch.float32), rank, pointed, best.view(torch.float32)]

        return worst_error(run(self.ops), run(TorchOps()))

    def _rand(self, *shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, self.dtype)

    def _norm(self, size: int = 0, scale: float = 1) -> Norm:
        return Norm(self._rand(size or self.width, scale=scale), 1e-5)

    def _linear(self, outputs: int, bias: bool) -> Linear:
        weight = self._rand(outputs, self.width, scale=0.05)
        return Linear(weight, self._rand(outputs) if bias else None)

    def _error(self, operation: str | Callable[..., object], *args: Any) -> float:
        """The twin runs in float32. Arguments are compared too, since some are written in place."""
        precise = tree_map_only(
            Tensor, lambda t: t.float().clone() if t.is_floating_point() else t, args
        )
        expected, actual = (
            getattr(ops, operation) if isinstance(operation, str) else partial(operation, ops)
            for ops in (TorchOps(), self.ops)
        )
        return worst_error(
            tree_leaves([actual(*args), args]), tree_leaves([expected(*precise), precise])
        )


def worst_error(actual: Iterable[object], expected: Iterable[Any]) -> float:
    """Integers must be equal."""
    errors = []
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(ours, Tensor) and ours.is_floating_point():
            error = (ours.float() - theirs).abs().max() / theirs.abs().max()
            errors.append(float(error) if error.isfinite() else torch.inf)
        elif isinstance(ours, Tensor):
            errors.append(0.0 if torch.equal(ours, theirs) else torch.inf)
    return max(errors)
