"""Gives our kernels the modules whose work they do exactly: RMS norms and plain products."""

import inspect
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from redshard_kernels.linear import Linear
from redshard_kernels.twins import TorchOps
from redshard_kernels.types import Norm

_Operation = Callable[[Tensor], Tensor]


@torch.no_grad()
def take_shortcuts(network: nn.Module, ops: TorchOps, dtype: torch.dtype) -> None:
    for module in network.modules():
        if type(module) is nn.Linear:
            if (weight := module.weight).dtype == dtype and weight.is_contiguous():
                bias = None if module.bias is None else module.bias.data
                linear = Linear(weight.data, bias)
                _replace(module, partial(_project, ops, linear), dtype)
        elif norm := _as_norm(module, dtype):
            _replace(module, partial(ops.rms_norm, norm=norm), dtype)


def _project(ops: TorchOps, linear: Linear, x: Tensor) -> Tensor:
    """Looks the method up for each call, as that is how the tuner finds products."""
    return ops.project(x, None, linear)


def _replace(module: nn.Module, ours: _Operation, dtype: torch.dtype) -> None:
    own = module.forward

    def forward(*inputs: Tensor, **named: Tensor) -> Tensor:
        (x,) = *inputs, *named.values()
        if x.dtype != dtype or not x.numel():
            return own(x)  # type: ignore[no-any-return]
        return ours(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)

    module.forward = forward


def _as_norm(module: nn.Module, dtype: torch.dtype) -> Norm | None:
    """Each family has a class of its own for this, with one of two gains, so it is tried out."""
    if "RMSNorm" not in type(module).__name__ or module.state_dict().keys() != {"weight"}:
        return None
    weight = module.get_parameter("weight").data
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    inputs = inspect.signature(module.forward).parameters
    if weight.ndim != 1 or not isinstance(eps, float) or len(inputs) != 1:
        return None
    x = torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0)).to(weight.device)
    x[1] *= eps**0.5  # so that it matters where `eps` is added
    if module(x.to(dtype)).dtype != dtype:
        return None
    for gain in (weight, weight.float() + 1):
        expected = torch.rms_norm(x, weight.shape, gain.float(), eps)
        if torch.allclose(module(x).float(), expected, rtol=1e-4, atol=1e-6):
            return Norm(gain, eps)
    return None
