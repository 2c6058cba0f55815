"""Takes apart the tensors in which a checkpoint holds all of a layer's experts."""

from collections.abc import Sequence

from torch import Tensor

from redshard_server.models.formats.base import Coded, Format
from redshard_server.models.formats.stored import Stored


class Fused:
    """Each expert has `rows` outputs, or twice as many as two halves or interleaved."""

    def __init__(self, name: str, count: int, rows: int, halves: bool, interleaved: bool) -> None:
        ways = [slice(None)]
        if interleaved:
            ways = [slice(0, None, 2), slice(1, None, 2)]
        elif halves:
            ways = [slice(rows), slice(rows, None)]
        self.name, self.count, self.outputs = name, count, rows * len(ways)
        self.picks = [(expert, way) for expert in range(count) for way in ways]

    def matrices(
        self, stored: Stored, format: Format, inputs: int, transposed: bool
    ) -> Sequence[Tensor | Coded]:
        shape = (self.count, self.outputs, inputs)
        if coded := format.experts(stored, self.name, shape, self.picks):
            return coded
        if transposed:
            dense = stored.claim(self.name, (self.count, inputs, self.outputs)).mT
        else:
            dense = stored.claim(self.name, shape)
        return [dense[pick] for pick in self.picks]

    def biases(self, stored: Stored) -> list[Tensor]:
        whole = stored.claim(f"{self.name}_bias", (self.count, self.outputs))
        return [whole[pick] for pick in self.picks]
