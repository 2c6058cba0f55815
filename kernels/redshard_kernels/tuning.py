"""Launch configurations, and the rules that choose among them. tables.py has the data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

RUNGS = (1, 16, 32, 64, 128, 256, 512)
"""The token counts at which the choice of a product may change."""
_FEWER_RUNGS = {"dense": RUNGS[:5], "packed": (1, 8, 16, 32)}
"""Past these, arithmetic is the limit, and the vendor's library does it best."""
_SLICED_GROUP = 128
"""With smaller groups, scaling the sums of slices costs more than it saves."""


class Shape(NamedTuple):
    """All that the choice of a product knows of a matrix."""

    layout: str
    """The name of its `Scheme`, or "dense", or "packed" for the `Packed` copy of a dense one."""
    outputs: int
    inputs: int

    @property
    def packed(self) -> "Shape":
        return self._replace(layout="packed")

    @property
    def rungs(self) -> tuple[int, ...]:
        return _FEWER_RUNGS.get(self.layout, RUNGS)


class Sweep(NamedTuple):
    """An attention kernel, for 16-bit heads of 128."""

    lanes: int
    """Query heads of all tokens in a tile."""
    keys: int
    warps: int
    stages: int
    waves: int
    """Work is split until each processor has about this many programs."""


class Product(NamedTuple):
    """A fused product, for 16-bit values. A program takes a tile of `tokens` by `rows`."""

    tokens: int
    least: int
    """Serves a weight of at least this many rows."""
    rows: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    """Programs that share the inputs of a tile."""
    slices: int = 1
    """For quantised weights. Above 1, warps share the inputs of a tile instead of its rows."""
    repeats: int = 1
    """Serves up to this many times `tokens`."""
    least_inputs: int = 0
    even: bool = False
    """Serves only rows that `depth` divides, since a short last step takes almost as long."""
    symmetric: bool = False
    """Serves only weights that have no zeros."""
    packed: bool = False
    """Reads the matrix's packed copy."""
    least_group: int = 0
    """Serves only weights that share a scale in groups of this size or more."""

    def serves(self, tokens: int, shape: Shape) -> bool:
        parts = shape.layout.split("-")  # the fields of a `Scheme`
        least_group = max(self.least_group, _SLICED_GROUP * (self.slices > 1))
        return (
            tokens <= self.tokens * self.repeats
            and shape.outputs >= self.least
            and shape.inputs >= self.least_inputs
            and not (self.even and shape.inputs % self.depth)
            and not (self.symmetric and len(parts) > 3)
            and not (parts[1:] and 0 < int(parts[1]) < least_group)
        )


class Chunks(NamedTuple):
    """The Gated DeltaNet's kernel for prompts, for 16-bit values."""

    tokens: int
    columns: int
    """Of a head's memory, for each program."""
    stages: int


_SMALL_CHUNKS = Chunks(tokens=16, columns=16, stages=1)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    free_tokens: int
    """Arithmetic rate over bandwidth: the tokens a step can take before arithmetic limits it."""
    narrow: Sweep
    """Attention for a token or two."""
    narrow_small: Sweep
    """The same, for heads of 64."""
    narrow_int8: Sweep | None = None
    """The same, over a cache in 8 bits, whose unpacking needs more programs at once."""
    wide: Sweep
    """Attention for prompts and shared prefixes."""
    products: tuple[Product, ...]
    """The first that fits is used. Where none does, the vendor's library is."""
    packed: tuple[Product, ...]
    """Tried before those, for a matrix that has a packed copy."""
    four_bits: tuple[Product, ...]
    eight_bits: tuple[Product, ...]
    """The same for quantised weights, which the vendor's library takes after they are expanded."""
    experts: tuple[Product, ...]
    quantised_experts: tuple[Product, ...]
    """Here `tokens` is an expert's, and the last serves any number."""
    delta: Chunks = _SMALL_CHUNKS
    measured: Mapping[tuple[Shape, int], Product | None] = field(default_factory=dict)
    """By shape and rung, what was fastest on this device. It overrides the table."""
    measured_sweeps: tuple[Sweep, Sweep] | None = None

    @property
    def distinct_sizes(self) -> list[int]:
        """Step sizes that between them launch every kernel."""
        return [*RUNGS, RUNGS[-1] + 1]

    def product(self, tokens: int, shape: Shape) -> Product | None:
        rung = next((rung for rung in shape.rungs if tokens <= rung), 0)
        narrow = shape.layout.startswith(("int4", "fp4"))
        quantised = self.four_bits if narrow else self.eight_bits
        table = {"dense": self.products, "packed": self.packed}.get(shape.layout, quantised)
        fits = (product for product in table if product.serves(tokens, shape))
        return self.measured.get((shape, rung), next(fits, None))

    def sweeps(self, head_bytes: int) -> tuple[Sweep, Sweep]:
        """Narrow and wide. Larger heads get smaller tiles, and smaller heads fewer warps."""
        if self.measured_sweeps:
            return self.measured_sweeps
        if head_bytes < 256:
            wide = self.wide._replace(warps=self.wide.warps // 2, waves=self.wide.waves * 2)
            return self.narrow_small, wide
        factor = head_bytes // 256

        def fit(sweep: Sweep) -> Sweep:
            lanes, keys = (max(16, size // factor) for size in (sweep.lanes, sweep.keys))
            return sweep._replace(lanes=lanes, keys=keys, warps=4 if factor > 1 else sweep.warps)

        return fit(self.narrow), fit(self.wide)
