"""Puts adapters into a model's products, so that no model need know of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from redshard_kernels.linear import Linear
from redshard_kernels.lora import Bank, Tiles, TorchLora
from redshard_kernels.types import Gate, HeadNorms, Inputs, LayerCache, Norm


class AdaptedOps(ABC):
    """Stands in for `lora.ops`, to which it leaves everything outside `adapting`."""

    def __init__(self, lora: TorchLora) -> None:
        self._lora, self._ops = lora, lora.ops
        self._tiles: Tiles | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    @abstractmethod
    def bank(self, linear: Linear) -> Bank | None: ...

    @contextmanager
    def adapting(self, table: Tensor) -> Iterator[None]:
        self._tiles = Tiles(table)
        try:
            yield
        finally:
            self._tiles = None

    def project(self, x: Tensor, norm: Norm | None, linear: Linear) -> Tensor:
        if not (self._tiles and (bank := self.bank(linear))):
            return self._ops.project(x, norm, linear)
        x = self._ops.rms_norm(x, norm) if norm else x
        self._lora.add(x, bank, self._tiles, total := self._ops.project(x, None, linear))
        return total

    def project_gated(
        self, x: Tensor, norm: Norm | None, gate_up: Linear, gate: Gate = "silu"
    ) -> Tensor:
        if not (self._tiles and (bank := self.bank(gate_up))):
            return self._ops.project_gated(x, norm, gate_up, gate)
        x = self._ops.rms_norm(x, norm) if norm else x
        return self._lora.gated(x, bank, self._tiles, self._ops.project(x, None, gate_up), gate)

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
        if not (self._tiles and self.bank(qkv)):
            return self._ops.project_qkv(x, norm, qkv, norms, rope, inputs, cache)
        return self._ops.rope_and_cache(self.project(x, norm, qkv), norms, rope, inputs, cache)

    def project_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        self._ops.project_add(x, linear, residual)
        if self._tiles and (bank := self.bank(linear)):
            self._lora.add(x, bank, self._tiles, residual)
