"""Chooses the prefill backend on a GPU, and says why."""

import sys
from typing import NamedTuple

import torch

from redshard_kernels.attention.flash import Varlen, flash_attn_varlen, torch_varlen
from redshard_kernels.types import Heads


class Abilities(NamedTuple):
    dtypes: tuple[torch.dtype, ...]
    max_head_size: int
    head_multiple: int
    windows: bool


_HALF = (torch.float16, torch.bfloat16)
ABILITIES = {
    "flash-attn (Composable Kernel)": Abilities(_HALF, 256, 8, windows=True),
    "flash-attn (Triton)": Abilities((*_HALF, torch.float32), 256, 1, windows=False),
    "torch's flash attention": Abilities(_HALF, 256, 8, windows=True),
}
"""A model feature that is not listed here must keep a model off these kernels: the Composable
Kernel build accepts a soft cap, for one, and ignores it."""


class Choice(NamedTuple):
    varlen: Varlen | None
    """None leaves prompts to our Triton kernel."""
    reason: str


def choose_flash(
    wanted: str, rocm: bool, heads: Heads, dtype: torch.dtype, windows: bool, plain: bool = True
) -> Choice:
    """`plain` says that no layer has a soft cap or sinks."""
    if wanted == "triton":
        return Choice(None, "--attention-backend asks for it")
    if wanted == "auto" and not rocm:
        return Choice(None, "flash attention is the default on ROCm only")
    if not plain:
        return Choice(None, "flash attention does not support this model's soft cap or sinks")
    name = "torch's flash attention"
    varlen: Varlen = torch_varlen
    if rocm:
        try:
            varlen = flash_attn_varlen()
        except Exception as error:  # a broken build can raise anything
            return Choice(None, f"flash-attn cannot be imported ({error})")
        interface = sys.modules["flash_attn.flash_attn_interface"]
        in_triton = getattr(interface, "USE_TRITON_ROCM", False)
        name = f"flash-attn ({'Triton' if in_triton else 'Composable Kernel'})"

    can = ABILITIES[name]
    if dtype not in can.dtypes:
        return Choice(None, f"{name} does not support {dtype}")
    if heads.size > can.max_head_size or heads.size % can.head_multiple:
        return Choice(None, f"{name} does not support heads of size {heads.size}")
    if windows and not can.windows:
        return Choice(None, f"{name} does not support sliding windows")
    return Choice(varlen, f"{name} supports this model")
