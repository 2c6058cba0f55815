"""Sampling in plain torch. It sorts, which the kernel does not, and draws the same tokens."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from redshard_kernels import rows as words
from redshard_kernels.rows import UNDRAWN, Picks, Rows

SCORE_LIMIT = 1e30
_MASK = 0xFFFFFFFF


class Part(NamedTuple):
    """One rank's logits, where ranks share the vocabulary. No row may filter."""

    first: int
    widest: int
    """The most ids that any rank has."""
    gather: Callable[[Tensor], Tensor]
    """Puts every rank's matrix side by side."""


def sample(logits: Tensor, rows: Rows, picks: Picks, out: Tensor, part: Part | None = None) -> None:
    out[picks.rows >= 0] = UNDRAWN
    line = ((picks.rows >= 0) & (picks.places == 0)).nonzero()[:, 0]
    row, left = picks.rows[line].long(), picks.drafts[line]
    rows.computed[row, 0] -= left
    while len(line):
        draft = rows.tokens[row, rows.computed[row, 0]]
        out[line] = token = _draw(logits[line].float(), rows, row, picks.masked[line], picks, part)
        right = (left > 0) & (token == draft)
        line, row, left = line[right] + 1, row[right], left[right] - 1
        rows.computed[row, 0] += 1


def score(logits: Tensor, tokens: Tensor, tops: Tensor, out: Tensor) -> None:
    if not (used := tops >= 0).any():
        return
    raw, own = logits[used].float(), tokens[used, None].long().clamp(min=0)
    logprobs, most = raw.log_softmax(dim=1), out.shape[1] // 2 - 1
    rank = (raw > raw.gather(1, own)).sum(dim=1, keepdim=True) + 1
    best = logprobs.topk(most)
    columns = logprobs.gather(1, own).view(torch.int32), rank.int(), best.indices.int()
    out[used] = torch.cat([*columns, best.values.view(torch.int32)], dim=1)


def _draw(
    scores: Tensor, rows: Rows, row: Tensor, own_mask: Tensor, picks: Picks, part: Part | None
) -> Tensor:
    settings = rows.settings[row]
    floats = settings.view(torch.float32)
    position = rows.computed[row, 0]
    broken = ~(scores.amax(dim=1) < torch.inf)

    first = part.first if part else 0
    ids = slice(first, first + scores.shape[1])
    if (biased := settings[:, words.BIASED] > 0).any():
        scores[biased] += rows.bias[row[biased], ids].view(torch.float32)
    repetition, presence, frequency = floats[:, words.REPETITION : words.TOP_K].T[:, :, None]
    if ((repetition != 1) | (presence != 0) | (frequency != 0)).any():
        seen = rows.seen[row, ids]
        shrunk = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores = torch.where(seen > 0, shrunk, scores)
        scores -= frequency * (seen >> 1) + presence * (seen > 1)

    if (hot := floats[:, words.TEMPERATURE] > 0).any():
        scaled = scores[hot] / floats[hot, words.TEMPERATURE, None]
        scores[hot] = scaled.clamp(-SCORE_LIMIT, SCORE_LIMIT)
    if (masked := position < settings[:, words.MASKED_UNTIL]).any():
        scores[masked] = _allow(scores[masked], rows.mask[row[masked]], ids)
    if (masked := own_mask >= 0).any():
        scores[masked] = _allow(scores[masked], picks.masks[own_mask[masked]], ids)
    if hot.any():
        noise = _gumbel(settings[hot], position[hot], ids)
        scores[hot] = _filter(scores[hot], settings[hot]) + noise

    token = scores.argmax(dim=1).int() + first
    if part:
        best = scores.amax(dim=1).masked_fill(broken, torch.inf)
        best, winner = part.gather(best[:, None]).max(dim=1, keepdim=True)
        token, broken = part.gather(token[:, None]).gather(1, winner)[:, 0], best[:, 0].isposinf()
    rows.tokens[row, position] = token
    rows.seen[row, token] += 2
    return token.masked_fill(broken, -1)


def _allow(scores: Tensor, masks: Tensor, ids: slice) -> Tensor:
    bits = masks[:, :, None] >> torch.arange(32, device=masks.device).int()
    return scores.where(bits.flatten(1)[:, ids] & 1 > 0, -torch.inf)


def _filter(scores: Tensor, settings: Tensor) -> Tensor:
    """Applies min_p and top_k, then top_p to what is left. Equal scores stay or go together."""
    floats, top_k = settings.view(torch.float32), settings[:, words.TOP_K, None].long()
    top_p = floats[:, words.TOP_P, None]
    floor = scores.amax(dim=1, keepdim=True) + floats[:, words.MIN_P, None].log()
    if ((top_k > 0) | (top_p < 1)).any():
        ranked = scores.sort(dim=1, descending=True).values
        floor = floor.maximum(
            ranked.gather(1, (top_k.clamp(max=scores.shape[1]) - 1) % scores.shape[1])
        )
        chances = ranked.masked_fill(ranked < floor, -torch.inf).double().softmax(dim=1)
        last = (chances.cumsum(dim=1)[:, :-1] < top_p).sum(dim=1, keepdim=True)
        floor = torch.where(top_p < 1, floor.maximum(ranked.gather(1, last)), floor)
    return scores.masked_fill(scores < floor, -torch.inf)


def _gumbel(settings: Tensor, position: Tensor, tokens: slice) -> Tensor:
    """Noise that depends on seed, position and token alone, so it survives batching."""
    low, high = (settings[:, word].long() & _MASK for word in (words.SEED_LOW, words.SEED_HIGH))
    first = _mix(low ^ _mix((high + position) & _MASK))
    second = _mix(high ^ _mix((first + position) & _MASK))
    ids = torch.arange(tokens.start, tokens.stop, device=settings.device)
    bits = _mix((_mix(ids ^ first[:, None]) + second[:, None]) & _MASK)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-torch.log1p(-uniform)).log()


def _mix(x: Tensor) -> Tensor:
    """A 32-bit hash, with the constants of Chris Wellons's public-domain search for mixers."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _MASK
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _MASK
    return x ^ (x >> 15)
