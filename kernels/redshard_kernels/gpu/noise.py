"""The sampler's Gumbel noise, a hash of seed, position and token, and the choice of a winner."""

import triton
import triton.language as tl

from redshard_kernels import rows
from redshard_kernels.twin_sampling import SCORE_LIMIT

SEED_LOW, SEED_HIGH = tl.constexpr(rows.SEED_LOW), tl.constexpr(rows.SEED_HIGH)
LIMIT, INF = tl.constexpr(SCORE_LIMIT), tl.constexpr(float("inf"))


@triton.jit
def highest(values: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest value, and the lowest id that has it."""
    value = tl.max(values)
    return value, tl.min(tl.where(values == value, ids, 2**30))


@triton.jit
def real(settings: tl.tensor, word: tl.constexpr) -> tl.tensor:
    return tl.load(settings + word).to(tl.float32, bitcast=True)


@triton.jit
def gumbel(settings: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    low = tl.load(settings + SEED_LOW).to(tl.uint32, bitcast=True)
    high = tl.load(settings + SEED_HIGH).to(tl.uint32, bitcast=True)
    first = _mix(low ^ _mix(high + position.to(tl.uint32)))
    second = _mix(high ^ _mix(first + position.to(tl.uint32)))
    bits = _mix(_mix(ids.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # Winners come from the smallest u, where 1 - u would round them together.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u * (1 / 3))), -tl.log(1 - u)))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)
