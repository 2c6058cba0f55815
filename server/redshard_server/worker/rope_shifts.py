"""Under long RoPE, sends each token to the part of the table of angles that its sequence uses."""

import numpy as np
import torch
from torch import Tensor

from redshard_router.engine.plan import StepPlan
from redshard_server.worker.transfer import to_device


class RopeShifts:
    def __init__(self, rows: int, step_tokens: int, device: torch.device) -> None:
        self.by_row = np.zeros(rows, np.int32)
        self._by_token = torch.zeros(step_tokens, dtype=torch.int32, device=device)

    def send(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self.by_row[admission.row] = admission.rope_shift
        shifts = self.by_row[plan.rows].repeat(plan.counts)
        self._by_token[: len(shifts)] = to_device(shifts, self._by_token.device)

    def apply(self, positions: Tensor) -> Tensor:
        """It may be captured in a graph."""
        return positions + self._by_token[: len(positions)]
