"""Builds a GPU's attention backends, checks them against the twin, and chooses one."""

import logging
from dataclasses import dataclass, replace

import torch

from redshard_kernels.attention.base import Attention
from redshard_kernels.attention.check import TOLERANCE, attention_error
from redshard_kernels.attention.flash import FlashAttention
from redshard_kernels.attention.select import choose_flash
from redshard_kernels.gpu.attention import TritonAttention
from redshard_kernels.gpu.launcher import Launcher
from redshard_kernels.tuning import Tuning
from redshard_kernels.types import Heads
from redshard_router.settings import StartupError

log = logging.getLogger(__name__)

_QUOTED = 500


@dataclass(frozen=True, kw_only=True)
class AttentionSetup:
    heads: Heads
    windows: tuple[int, ...]
    plain: bool
    """No layer has a soft cap or sinks."""
    int8: bool = False
    """The cache is in 8 bits."""
    max_rows: int
    max_keys: int
    """The most that a flash kernel is given at once."""
    dtype: torch.dtype
    device: torch.device
    processors: int
    launcher: Launcher

    def triton(self, tuning: Tuning) -> TritonAttention:
        if self.int8 and tuning.narrow_int8:
            tuning = replace(tuning, narrow=tuning.narrow_int8)
        return TritonAttention(
            self.heads, self.dtype, self.max_rows, tuning, self.processors, self.launcher,
            self.device,
        )  # fmt: skip

    def flash(self, wanted: str, rest: TritonAttention) -> tuple[FlashAttention | None, str]:
        """A backend that has matched the twin, or none. And the reason."""
        varlen, reason = choose_flash(
            wanted, bool(torch.version.hip), self.heads, self.dtype, any(self.windows), self.plain
        )
        if not varlen:
            return None, reason
        flash = FlashAttention(self.heads, varlen, rest, self.max_keys)
        if problem := self.problem(flash):
            log.warning("%s", reason := f"flash attention {problem}")
            return None, reason
        return flash, reason

    def choose(self, wanted: str, faster: str | None, ours: TritonAttention) -> Attention:
        """`faster` is the backend that was measured to be, and settles "auto"."""
        if problem := self.problem(ours):
            raise StartupError(f"the Triton attention kernel {problem} on this device")
        measured = faster if wanted == "auto" else None
        flash, reason = self.flash(measured or wanted, ours)
        if measured == ("flash" if flash else "triton"):
            reason = "it was measured to be faster"
        if flash:
            log.info("Attention: flash for prompts, as %s; Triton for the rest", reason)
        elif wanted == "flash":
            raise StartupError(f"--attention-backend flash cannot be used: {reason}")
        else:
            log.info("Attention: Triton, as %s", reason)
        return flash or ours

    def copy_bytes(self, backend: Attention) -> int:
        """The most memory that it may take for copies of keys and values."""
        each = self.heads.kv * (2 * self.heads.size * self.dtype.itemsize + 32)
        return self.max_keys * each if isinstance(backend, FlashAttention) else 0

    def error(self, backend: Attention) -> float:
        return max(
            attention_error(
                backend,
                self.heads,
                self.dtype,
                self.device,
                window,
                plain=self.plain,
                int8=self.int8,
            )
            for window in set(self.windows)
        )

    def problem(self, backend: Attention) -> str | None:
        try:
            error = self.error(backend)
        except Exception as failure:  # Triton and flash-attn raise many unrelated kinds
            return f"failed ({' '.join(str(failure).split())[:_QUOTED]})"
        if error > TOLERANCE[self.dtype]:
            return f"differs from its torch twin by {error:.2g}"
        return None
