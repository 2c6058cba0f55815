"""Quantises weights while they load, with no calibration data."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redshard_kernels.quantised import Scheme
from redshard_router.settings import QuantizeName
from redshard_server.models.formats.base import Block

_INT4_GROUP = 64
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8)
_TINY = 2**-24


def rounded_scheme(name: QuantizeName) -> Scheme:
    if name == "int4":
        return Scheme(name, _INT4_GROUP, torch.float16, torch.uint8)
    return Scheme(name, 0, torch.float32)


def quantise(values: Tensor, scheme: Scheme) -> Block:
    values = values.float()
    if scheme.code == "int4":
        return _int4(values, scheme)
    largest = values.abs().amax(1, keepdim=True).clamp_(min=_TINY)
    if scheme.code == "int8":
        scales = largest / 127
        return Block((values / scales).round_().add_(128).to(torch.uint8), scales)
    scales = largest / torch.finfo(torch.float8_e4m3fn).max
    return Block((values / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales)


def _int4(values: Tensor, scheme: Scheme) -> Block:
    """Each group takes the range with the least squared error, which often clips its extremes."""
    columns = values.shape[1]
    groups = F.pad(values, (0, -columns % scheme.group)).unflatten(1, (-1, scheme.group))
    low = groups.amin(2, keepdim=True).clamp_(max=0)
    step = (groups.amax(2, keepdim=True).clamp_(min=0) - low).div_(15).clamp_(min=_TINY)
    zeros = (-low / step).round_()

    def levels(scales: Tensor) -> Tensor:
        return torch.div(groups, scales).round_().clamp_(-zeros, 15 - zeros)

    tried = torch.stack([(step * clip).to(scheme.scales) for clip in _CLIPS])
    errors = [torch.linalg.vector_norm(levels(s).mul_(s).sub_(groups), dim=2) for s in tried]
    scales = tried.gather(0, torch.stack(errors).argmin(0)[None, ..., None])[0]
    codes = levels(scales).add_(zeros).to(torch.uint8).flatten(1)[:, :columns]
    return Block(codes, scales[..., 0], zeros[..., 0])
