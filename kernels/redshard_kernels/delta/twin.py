"""The Gated DeltaNet in plain torch, for entries of equal length together."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redshard_kernels.delta.types import DeltaWeights, Recurrence

_CHUNK = 64


def delta_net(
    projected: Tensor, controls: Tensor, weights: DeltaWeights, step: Recurrence
) -> Tensor:
    """Advances the states. `controls` holds each value head's strength, and then its time step."""
    shape, (rows, firsts, counts, _) = weights.shape, step.entries.T
    out = projected.new_zeros(len(projected), shape.values)
    for count in set(counts.tolist()) - {0}:
        first, slots = firsts[counts == count], step.slots[rows[counts == count], 0]
        tokens = first[:, None] + torch.arange(count, device=first.device)
        state = step.states[slots].masked_fill_(step.positions[first, None] == 0, 0)
        mixed, gates = projected[tokens].float().split([shape.channels, shape.values], dim=2)
        read = _advance(state, mixed, controls[tokens].float(), weights)
        read = F.rms_norm(read, read.shape[-1:], weights.norm.weight.float(), weights.norm.eps)
        out[tokens] = (read.flatten(2) * F.silu(gates)).to(out.dtype)
        step.states[slots] = state
    return out


def _advance(state: Tensor, mixed: Tensor, controls: Tensor, weights: DeltaWeights) -> Tensor:
    shape, batch = weights.shape, len(state)
    history = state[:, : shape.history].view(batch, -1, shape.channels)
    mixed = torch.cat([history, mixed], dim=1)
    history.copy_(mixed[:, 1 - shape.taps :])
    mixed = F.silu((mixed.unfold(1, shape.taps, 1) * weights.taps[:, 0]).sum(dim=3))

    both = mixed[..., : -shape.values].unflatten(2, (-1, shape.key_size))
    both = both * (both.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt()
    q, k = both.repeat_interleave(shape.value_heads // shape.key_heads, dim=2).chunk(2, dim=2)
    v = mixed[..., -shape.values :].unflatten(2, (-1, shape.value_size))
    strength, time = controls[..., None].chunk(2, dim=2)
    decay = -weights.log_rates[:, None].exp() * F.softplus(time + weights.step_biases[:, None])

    memory = state[:, shape.history :].view(batch, -1, shape.key_size, shape.value_size)
    parts = (q * shape.key_size**-0.5, k, v, strength.sigmoid(), decay)
    chunks = zip(*(part.transpose(1, 2).split(_CHUNK, dim=2) for part in parts), strict=True)
    return torch.cat([_chunk(memory, *chunk) for chunk in chunks], dim=2).transpose(1, 2)


def _chunk(
    memory: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log: Tensor
) -> Tensor:
    """Each token's correction depends on the earlier ones', which is a triangular system."""
    log = log.cumsum(dim=2)
    between, last = (log - log.mT).tril().exp().tril(), log[:, :, -1:]
    errors = strength * (v - log.exp() * (k @ memory))
    overlaps = strength * between * (k @ k.mT)
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    read: Tensor = log.exp() * (q @ memory) + (between * (q @ k.mT)) @ corrections
    memory.mul_(last.exp()).add_((k * (last - log).exp()).mT @ corrections)
    return read
