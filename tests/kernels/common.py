"""Kernels run on the GPU where there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from redshard_kernels.gpu.attention import TritonAttention
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.gpu.ops import TritonOps
from redshard_kernels.tables import tuning_for
from redshard_server.worker.device import architecture

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TUNING = tuning_for(architecture(DEVICE) if ON_GPU else "gfx90a")
# The interpreter's bfloat16 dot is wrong.
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * ON_GPU
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def triton_ops(product=None):
    """With no `product`, products go to the vendor's library between separate kernels."""
    ops = TritonOps(TUNING, Launcher())
    ops.products.choose = lambda tokens, linear: product
    return ops


def triton_attention(heads, dtype, max_entries=16, processors=8):
    return TritonAttention(heads, dtype, max_entries, TUNING, processors, Launcher(), DEVICE)
