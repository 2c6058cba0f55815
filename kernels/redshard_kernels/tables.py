"""The launch configurations of each GPU architecture.

Hopper's are measured. The others are chosen to fit 64 KiB of LDS with few or no spills.
"""

from dataclasses import replace
from functools import partial

from redshard_kernels.tuning import Chunks, Product, Sweep, Tuning

_packed = partial(Product, packed=True)


def _hopper_tiles(depth: int, stages: int, *large: Product) -> tuple[Product, ...]:
    """For several tokens and quantised weights. Two programs must fit on a processor at once, so
    that one unpacks while the other multiplies. `large` are tried first past 256 tokens."""
    tall = Product(tokens=128, least=0, rows=64, depth=depth, warps=4, stages=stages)
    short = Product(tokens=64, least=0, rows=64, depth=128, warps=4, stages=4)
    return (
        Product(tokens=16, least=12000, rows=64, depth=256, warps=4, stages=3),
        Product(tokens=16, least=0, rows=64, depth=256, warps=4, stages=3, splits=4),
        Product(tokens=32, least=12000, rows=128, depth=256, warps=8, stages=3),
        short._replace(tokens=32, splits=4),
        short._replace(least=12000, rows=128, warps=8),
        short._replace(least_inputs=8000, splits=4),
        short._replace(splits=2),
        Product(tokens=128, least=12000, rows=128, depth=64, warps=8, stages=4),
        tall._replace(least_inputs=8000, splits=4),
        tall._replace(least=6000, splits=2),
        short._replace(repeats=2, splits=2),
        Product(tokens=256, least=12000, rows=64, depth=64, warps=4, stages=3),
        tall._replace(repeats=2, least_inputs=8000, splits=2),
        tall._replace(repeats=2, least=6000),
        short._replace(repeats=4),
        *large,
        Product(tokens=256, least=6000, rows=64, depth=64, warps=4, stages=3, repeats=2),
        tall._replace(repeats=4),
    )


HOPPER = Tuning(
    free_tokens=256,
    narrow=Sweep(lanes=16, keys=64, warps=2, stages=2, waves=2),
    narrow_small=Sweep(lanes=16, keys=64, warps=4, stages=3, waves=2),
    delta=Chunks(tokens=32, columns=32, stages=3),
    narrow_int8=Sweep(lanes=16, keys=64, warps=4, stages=3, waves=3),
    wide=Sweep(lanes=128, keys=64, warps=8, stages=3, waves=1),
    products=(
        Product(tokens=1, least=6000, rows=2, depth=2048, warps=8, stages=1, even=True),
        Product(tokens=1, least=3000, rows=4, depth=2048, warps=4, stages=1, even=True),
        Product(tokens=1, least=0, rows=4, depth=1024, warps=4, stages=1, least_inputs=10000),
        Product(tokens=1, least=0, rows=4, depth=2048, warps=4, stages=1, even=True),
        Product(tokens=1, least=0, rows=4, depth=1024, warps=4, stages=1),
        Product(tokens=16, least=6000, rows=64, depth=256, warps=4, stages=4),
        Product(tokens=16, least=3000, rows=32, depth=256, warps=4, stages=4),
        Product(tokens=16, least=0, rows=16, depth=512, warps=2, stages=4),
        Product(tokens=32, least=12000, rows=128, depth=128, warps=4, stages=3),
        Product(tokens=32, least=6000, rows=64, depth=128, warps=4, stages=4),
        Product(tokens=32, least=3000, rows=32, depth=256, warps=4, stages=4),
        Product(tokens=32, least=0, rows=16, depth=256, warps=4, stages=4),
        Product(tokens=64, least=12000, rows=128, depth=128, warps=4, stages=3),
        Product(tokens=64, least=6000, rows=64, depth=128, warps=4, stages=4),
        Product(tokens=64, least=3000, rows=32, depth=128, warps=4, stages=6),
        Product(tokens=128, least=12000, rows=128, depth=128, warps=4, stages=3),
    ),
    packed=(
        _packed(1, least=6000, rows=4, depth=4096, warps=4, stages=1, even=True),
        _packed(1, least=0, rows=4, depth=2048, warps=2, stages=1),
        _packed(8, least=3000, rows=16, depth=512, warps=2, stages=3, slices=2),
        _packed(8, least=0, rows=16, depth=1024, warps=4, stages=3, slices=4),
        _packed(16, least=3000, rows=16, depth=512, warps=2, stages=3, slices=2, least_inputs=3000),
        _packed(16, least=12000, rows=32, depth=256, warps=2, stages=3),
        _packed(16, least=0, rows=16, depth=1024, warps=4, stages=3, slices=4, least_inputs=6000),
        _packed(32, least=12000, rows=64, depth=256, warps=4, stages=3),
    ),
    four_bits=(
        Product(1, least=12000, rows=32, depth=512, warps=4, stages=3, slices=4, symmetric=True),
        Product(tokens=1, least=12000, rows=32, depth=1024, warps=8, stages=3, slices=8),
        Product(tokens=1, least=0, rows=16, depth=1024, warps=4, stages=3, slices=4),
        Product(tokens=1, least=6000, rows=8, depth=2048, warps=2, stages=1, even=True),
        Product(tokens=1, least=0, rows=4, depth=2048, warps=2, stages=1, even=True),
        Product(tokens=1, least=0, rows=4, depth=1024, warps=1, stages=1),
        *_hopper_tiles(128, 3, Product(128, 12000, 128, 64, 8, 4, repeats=4, least_group=128)),
    ),
    eight_bits=(
        Product(tokens=1, least=12000, rows=4, depth=1024, warps=2, stages=1),
        Product(tokens=1, least=0, rows=16, depth=512, warps=4, stages=4, slices=4),
        Product(tokens=1, least=0, rows=4, depth=1024, warps=2, stages=1),
        *_hopper_tiles(depth=64, stages=4),
    ),
    experts=(
        Product(tokens=1, least=0, rows=4, depth=1024, warps=4, stages=1),
        Product(tokens=16, least=0, rows=64, depth=128, warps=4, stages=4),
        Product(tokens=64, least=0, rows=128, depth=64, warps=4, stages=4),
        Product(tokens=128, least=0, rows=128, depth=64, warps=8, stages=3),
    ),
    quantised_experts=(
        Product(tokens=1, least=16000, rows=16, depth=1024, warps=4, stages=1),
        Product(tokens=1, least=0, rows=8, depth=1024, warps=1, stages=1),
        Product(tokens=16, least=0, rows=64, depth=256, warps=4, stages=3),
        Product(tokens=32, least=0, rows=64, depth=128, warps=4, stages=3),
        Product(tokens=64, least=0, rows=128, depth=64, warps=4, stages=3),
        Product(tokens=128, least=0, rows=128, depth=64, warps=8, stages=3),
    ),
)
_CDNA_TILES = (
    Product(tokens=16, least=0, rows=32, depth=256, warps=4, stages=2, slices=4),
    Product(tokens=16, least=0, rows=32, depth=256, warps=2, stages=2),
    Product(tokens=64, least=0, rows=64, depth=128, warps=4, stages=2, repeats=4),
)
CDNA = Tuning(
    free_tokens=128,
    narrow=Sweep(lanes=16, keys=64, warps=4, stages=1, waves=2),
    narrow_small=Sweep(lanes=16, keys=64, warps=2, stages=1, waves=4),
    wide=Sweep(lanes=128, keys=32, warps=4, stages=1, waves=2),
    products=(
        Product(tokens=1, least=0, rows=4, depth=2048, warps=4, stages=1),
        Product(tokens=16, least=0, rows=32, depth=256, warps=2, stages=2),
    ),
    packed=(
        _packed(tokens=1, least=0, rows=4, depth=2048, warps=2, stages=1),
        _packed(tokens=16, least=0, rows=16, depth=1024, warps=4, stages=1, slices=4),
    ),
    four_bits=(Product(tokens=1, least=0, rows=4, depth=2048, warps=1, stages=1), *_CDNA_TILES),
    eight_bits=(Product(tokens=1, least=0, rows=4, depth=1024, warps=1, stages=1), *_CDNA_TILES),
    experts=(
        Product(tokens=1, least=0, rows=4, depth=1024, warps=4, stages=1),
        Product(tokens=16, least=0, rows=64, depth=128, warps=4, stages=2),
        Product(tokens=64, least=0, rows=128, depth=64, warps=4, stages=2),
    ),
    quantised_experts=(
        Product(tokens=1, least=0, rows=4, depth=4096, warps=2, stages=1),
        Product(tokens=16, least=0, rows=64, depth=128, warps=4, stages=1),
        Product(tokens=64, least=0, rows=64, depth=64, warps=4, stages=1),
    ),
)
_MODEST_EXPERTS = (
    Product(tokens=1, least=0, rows=4, depth=1024, warps=4, stages=1),
    Product(tokens=16, least=0, rows=32, depth=64, warps=4, stages=1),
    Product(tokens=32, least=0, rows=64, depth=64, warps=4, stages=1),
)
MODEST = Tuning(
    free_tokens=128,
    narrow=Sweep(lanes=16, keys=16, warps=4, stages=1, waves=2),
    narrow_small=Sweep(lanes=16, keys=16, warps=2, stages=1, waves=4),
    wide=Sweep(lanes=64, keys=16, warps=4, stages=1, waves=2),
    products=(Product(tokens=1, least=0, rows=4, depth=1024, warps=4, stages=1),),
    packed=(_packed(tokens=1, least=0, rows=2, depth=2048, warps=2, stages=1),),
    four_bits=(
        Product(tokens=1, least=0, rows=4, depth=2048, warps=2, stages=1),
        Product(tokens=16, least=0, rows=64, depth=64, warps=4, stages=1, repeats=4),
    ),
    eight_bits=(
        Product(tokens=1, least=0, rows=4, depth=1024, warps=2, stages=1),
        Product(tokens=16, least=0, rows=64, depth=64, warps=4, stages=1, repeats=4),
    ),
    experts=_MODEST_EXPERTS,
    quantised_experts=_MODEST_EXPERTS,
)
"""For RDNA, and for any architecture that has no table."""

TABLES = {"sm_90": HOPPER, "gfx90a": CDNA, "gfx942": replace(CDNA, free_tokens=256)}


def tuning_for(architecture: str) -> Tuning:
    return TABLES.get(architecture, MODEST)
