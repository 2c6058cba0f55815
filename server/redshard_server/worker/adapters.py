"""The device's adapter slots: this rank's part of each adapter, and which tokens use which."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from redshard_kernels.adapted import AdaptedOps
from redshard_kernels.attention.base import Ints
from redshard_kernels.linear import Linear
from redshard_kernels.lora import BOOST, RANK_BLOCK, Bank, TorchLora, tile_table
from redshard_kernels.twins import TorchOps
from redshard_router.engine.plan import Load
from redshard_router.messages import AdapterRoom
from redshard_router.peft import Matrix, short_name
from redshard_server.models.base import Model
from redshard_server.models.config import ModelConfig
from redshard_server.models.formats.stored import upload
from redshard_server.models.llama import Llama
from redshard_server.models.load import Checkpoint
from redshard_server.models.place import Place, Span
from redshard_server.models.weights import Weights

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Home(NamedTuple):
    """Where a part of a module goes, in each slot."""

    a: Tensor
    b: Tensor
    inputs: Span
    rows: Span


class DeviceAdapters(AdaptedOps):
    """A product gets its bank in the first pass that is `adapting`, which start-up must make.

    So a module is offered only if its adapter would really be applied. The head's would not be,
    nor an expert's.
    """

    weights: Weights

    def __init__(self, lora: TorchLora, room: AdapterRoom) -> None:
        super().__init__(lora)
        self.room = room
        self.modules: dict[str, tuple[int, int]] = {}
        """This stage's part of `Ready.adaptable`."""
        self._banks: dict[int, Bank | None] = {-1: None}
        self._homes = defaultdict[str, list[_Home]](list)
        self._ranks = [0] * room.slots

    def table(self, slots: Sequence[int], counts: Sequence[int], tokens: int) -> Ints:
        """For entries that have these slots and counts, and then padding."""
        each = np.array([*slots, -1]).repeat([*counts, tokens - sum(counts)])
        return tile_table(each, self._ranks)

    def load(self, load: Load) -> None:
        slot = load.slot
        if load.first:
            self._ranks[slot] = 0
            banks = filter(None, self._banks.values())
            if held := [half[slot] for bank in banks for half in (bank.a, bank.b)]:
                torch._foreach_zero_(held)
        for name, module in load.modules.items():
            rank = module.a.shape[0]
            self._ranks[slot] = max(self._ranks[slot], rank)
            for a, b, inputs, rows in self._homes.get(name, ()):
                a[slot, :rank] = self._upload(
                    module.a, slice(None), slice(inputs.start, inputs.stop)
                )
                own = self._upload(module.b, slice(rows.start, rows.stop)).float()
                torch.mul(own.T, module.scale * BOOST, out=b[slot, :rank])

    def bank(self, linear: Linear) -> Bank | None:
        if linear.key not in self._banks:
            self._banks[linear.key] = self._allocate(linear)
        return self._banks[linear.key]

    def _allocate(self, linear: Linear) -> Bank | None:
        parts, inputs = self.weights.linears[linear.key]
        shapes = {short_name(name): (rows.whole, inputs.whole) for name, rows in parts}
        sizes, wanted = tuple(rows.size for _, rows in parts), self.room.modules
        if sum(sizes) != linear.outputs or (wanted is not None and wanted.isdisjoint(shapes)):
            return None
        self.modules |= shapes
        slots, rank = self.room.slots, -(-self.room.rank // RANK_BLOCK) * RANK_BLOCK
        a, b = (
            torch.empty(shape, dtype=self.weights.dtype, device=self.weights.device)
            for shape in ((slots, len(parts), rank, inputs.size), (slots, rank, linear.outputs))
        )
        each = zip(parts, a.unbind(1), b.split(sizes, dim=2), strict=True)
        for (name, rows), own_a, own_b in each:
            self._homes[short_name(name)].append(_Home(own_a, own_b, inputs, rows))
        return Bank(a, b, sizes)

    def _upload(self, matrix: Matrix, *part: slice) -> Tensor:
        stored = torch.frombuffer(matrix.data, dtype=_DTYPES[matrix.dtype]).view(matrix.shape)
        return upload(stored[part], self.weights.device)


def with_adapters(checkpoint: Checkpoint, room: AdapterRoom | None) -> Checkpoint:
    """Its model has `DeviceAdapters` for ops, unless there is no room to make."""
    if room is None:
        return checkpoint

    def declare(
        config: ModelConfig, dtype: torch.dtype, device: torch.device, ops: TorchOps, place: Place
    ) -> Model:
        adapters = DeviceAdapters(_lora_for(device)(ops), room)
        model = checkpoint.declare(config, dtype, device, cast(TorchOps, adapters), place)
        assert isinstance(model, Llama), "`open_model` refuses adapters for any other"
        adapters.weights = model.weights
        return model

    return checkpoint._replace(declare=declare)


def adapters_of(model: Model) -> DeviceAdapters | None:
    return ops if isinstance(ops := cast(object, model.ops), DeviceAdapters) else None


def _lora_for(device: torch.device) -> type[TorchLora]:
    if device.type != "cuda":
        return TorchLora
    from redshard_kernels.gpu.lora import TritonLora  # the CPU needs no Triton

    return TritonLora
