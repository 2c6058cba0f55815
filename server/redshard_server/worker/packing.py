"""Gives bfloat16 matrices a packed copy, where it is faster and there is memory to spare.

The dense ones stay, since unpacking them for each large step would cost more than half of it.
"""

import gc
import logging
from dataclasses import replace

import torch
from torch import Tensor

from redshard_kernels.gpu.launcher import load
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.packed import Packed, pack, packed_bytes
from redshard_router.settings import Settings
from redshard_server.tune.calls import Matrices, repeat
from redshard_server.tune.tuner import Tuner

log = logging.getLogger(__name__)

FEWEST_ROWS = 1024
"""Fewer gain nothing. Nor may ranks, which each decide alone, round an experts' router apart."""


@torch.inference_mode()
def pack_weights(ops: TritonOps, tuner: Tuner, settings: Settings, spare: int) -> int:
    """Follows `Tuner.tune`. Returns the bytes that the copies take."""
    if settings.pack_weights == "off" or tuner.attention.dtype != torch.bfloat16:
        return 0
    forced = settings.pack_weights == "on"
    large = (each for each in tuner.matrices if each.shape.outputs >= FEWEST_ROWS)
    dense = [each for each in large if each.shape.layout == "dense"]
    wanted = sum(packed_bytes(*each.shape[1:]) * len(each.calls) for each in dense)
    if wanted > spare and not forced:
        log.info("Weights: not packed, which would take %.1f GiB from the cache", wanted / 2**30)
        return 0

    before = _reserved()
    groups = [each for each in map(_with_copies, dense) if each.copies]
    tuner.tune_copies(groups, settings)
    tuning = ops.products.tuning = tuner.tuning
    groups = [
        each
        for each in groups
        if (forced or tuner.knows(each.shape))
        and any(each.in_use(tuning, rung) for rung in each.rungs)
    ]
    ops.products.copies = {key: copy for each in groups for key, copy in each.copies.items()}
    _compile(ops, groups)
    taken = _reserved() - before
    log.info("Weights: %d packed copies, %.1f GiB", len(ops.products.copies), taken / 2**30)
    return taken


def _with_copies(dense: Matrices) -> Matrices:
    """Without those that have too many exceptions."""
    weights = (call.linear.weight for call in dense.calls)
    copies: dict[object, Packed] = {
        w: copy for w in weights if isinstance(w, Tensor) and (copy := pack(w))
    }
    calls = [call for call in dense.calls if call.linear.weight in copies]
    return replace(dense, calls=calls, copies=copies)


def _compile(ops: TritonOps, groups: list[Matrices]) -> None:
    with ops.launch.compile_only() as kernels:
        for each in groups:
            for rung in each.rungs:
                repeat(ops, each.calls[:1], each.operands(rung))
    load(kernels)


def _reserved() -> int:
    gc.collect()  # a failed trial's traceback holds its contest, and so copies that were given up
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()
