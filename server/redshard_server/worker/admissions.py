"""Writes newly admitted requests into their rows on the device, all in one scatter."""

import struct

import numpy as np
from numpy.typing import NDArray

from redshard_kernels.rows import Rows
from redshard_router.engine.plan import Admission
from redshard_router.messages import Sampling
from redshard_server.worker.transfer import to_device

GREEDY_BELOW = 1e-5
_SETTINGS = struct.Struct("=6fiQ2i")  # the words of `Rows.settings`
_LARGEST = 1e18  # as a factor or a divisor, this keeps scores within float32


def admit(rows: Rows, admissions: list[Admission], history: bool = False) -> None:
    """Cached tokens are left out, unless their `history` is wanted."""
    indices: list[NDArray[np.integer]] = []
    values: list[NDArray[np.integer]] = []

    def write(start: int, data: NDArray[np.integer]) -> None:
        indices.append(np.arange(start, start + len(data)))
        values.append(data)

    penalised, biased = [], []
    for admission in admissions:
        row, sampling = admission.row, admission.sampling
        tokens = np.frombuffer(admission.tokens, np.int32)
        write(rows.index(rows.computed, row), np.array([admission.cached, admission.state]))
        for group, table in enumerate(admission.tables):
            start = rows.index(rows.pages, row) + group * rows.pages.stride(1)
            write(start, np.array(table, np.int32))
        first = 0 if history else admission.cached
        write(rows.index(rows.tokens, row) + first, tokens[first:])
        write(rows.index(rows.settings, row), _pack(admission, rows.seen.shape[1]))
        if _penalties(sampling) != (1, 0, 0):
            marks = 2 * np.bincount(tokens[admission.prompt_length :], minlength=tokens.max() + 1)
            marks[tokens[: admission.prompt_length]] |= 1
            ids = np.flatnonzero(marks)
            indices.append(rows.index(rows.seen, row) + ids)
            values.append(marks[ids])
            penalised.append(row)
        if bias := sampling.logit_bias:
            indices.append(rows.index(rows.bias, row) + np.array(list(bias)))
            values.append(np.array(list(bias.values()), np.float32).view(np.int32))
            biased.append(row)
        if admission.banned:
            allowed = np.ones(rows.mask.shape[1] * 32, bool)
            allowed[list(admission.banned)] = False
            write(
                rows.index(rows.mask, row), np.packbits(allowed, bitorder="little").view(np.int32)
            )

    device = rows.matrix.device
    for field, cleared in ((rows.seen, penalised), (rows.bias, biased)):
        if cleared:
            field.index_fill_(0, to_device(np.array(cleared), device), 0)
    where, what = to_device(np.concatenate(indices + values), device).view(2, -1)
    rows.matrix.view(-1).scatter_(0, where, what.int())


def _penalties(sampling: Sampling) -> tuple[float, float, float]:
    repetition = min(max(sampling.repetition_penalty, 1 / _LARGEST), _LARGEST)
    return repetition, sampling.presence_penalty, sampling.frequency_penalty


def _pack(admission: Admission, vocab: int) -> NDArray[np.int32]:
    sampling = admission.sampling
    greedy = sampling.temperature < GREEDY_BELOW or sampling.top_k == 1
    packed = _SETTINGS.pack(
        0 if greedy else min(sampling.temperature, _LARGEST),
        sampling.top_p,
        sampling.min_p,
        *_penalties(sampling),
        sampling.top_k if sampling.top_k < vocab else 0,
        sampling.seed,
        bool(sampling.logit_bias),
        admission.banned_until,
    )
    return np.frombuffer(packed, np.int32)
