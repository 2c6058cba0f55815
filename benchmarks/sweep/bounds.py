"""The least time that a step could take: its bytes or its arithmetic, whichever takes longer."""

import math
from typing import NamedTuple

from benchmarks.sweep.cases import Case
from benchmarks.sweep.checkpoints import list_tensors
from redshard_server.models.config import parse_config
from redshard_server.models.config_file import LINEAR


class Device(NamedTuple):
    bytes_per_s: float
    operations_per_s: float


class Bound:
    def __init__(self, case: Case, device: Device) -> None:
        self.device, self.config = device, parse_config(case.config, "the sweep")
        self.cache_bytes = 1 if "--kv-cache-dtype" in case.flags else 2
        self.head = self.config.vocab * self.config.hidden
        self.dense = self.experts = 0
        for name, (shape, _) in list_tensors(case.config).items():
            if ".experts." in name:
                self.experts += math.prod(shape)
            elif ".layers." in name:
                self.dense += math.prod(shape)
        self.width = case.bits / 8
        self.dense_width = 2 if self.experts else self.width  # MXFP4 covers only the experts
        self.head_width = self.width if case.gguf else 2

    def decode(self, requests: float, context: float) -> float:
        return self._seconds(requests, 1, self._keys(context), self._keys(context))

    def prompt(self, tokens: int) -> float:
        return self._seconds(1, tokens, self._keys(tokens), sum(map(self._keys, range(tokens))))

    def _keys(self, context: float) -> float:
        """How many a token sees, in all layers together."""
        layers = zip(self.config.kinds, self.config.windows, strict=True)
        return sum(min(context, window or context) for kind, window in layers if kind != LINEAR)

    def _seconds(self, requests: float, tokens: int, keys: float, pairs: float) -> float:
        """Each request has that many tokens, reads so many keys, and scores so many pairs."""
        config, heads = self.config, self.config.heads
        chosen = config.experts.chosen / config.experts.total if config.experts else 0
        visited = 1 - (1 - chosen) ** (requests * tokens)
        read = self.head * self.head_width + self.dense * self.dense_width
        read += self.experts * visited * self.width
        read += requests * keys * 2 * heads.kv * heads.size * self.cache_bytes
        if config.delta:  # its float32 state is read and written
            read += requests * config.kinds.count(LINEAR) * config.delta.floats * 8
        products = self.head + tokens * (self.dense + self.experts * chosen)
        operations = 2 * requests * (products + 2 * pairs * heads.query * heads.size)
        return max(read / self.device.bytes_per_s, operations / self.device.operations_per_s)
