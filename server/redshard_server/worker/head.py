"""From the last layer's output to drawn tokens and log-probabilities."""

import numpy as np
import torch
from torch import Tensor

from redshard_kernels.rows import Rows
from redshard_server.models.base import Model
from redshard_server.worker.scores import SCORE_WORDS
from redshard_server.worker.transfer import to_device


class Head:
    def __init__(self, model: Model, rows: Rows, vocab: int) -> None:
        """Only the first `vocab` tokens are ever drawn."""
        self.model, self.rows, self.vocab = model, rows, vocab

    def draw(
        self, hidden: Tensor, picks: Tensor, tops: Tensor, drawn: Tensor, scores: Tensor
    ) -> None:
        """As `TorchOps.sample` and `score`. It may be captured in a graph."""
        logits = self.model.logits(hidden)
        self.model.ops.sample(logits[:, : self.vocab], self.rows, picks, drawn)
        self.model.ops.score(logits, drawn, tops, scores)

    def score_prompt(self, hidden: Tensor, targets: list[int], top: int, chunk: int) -> Tensor:
        """Takes `chunk` tokens at a time, so that their logits need no more memory than a draw."""
        parts = []
        for at in range(0, len(targets), chunk):
            tokens = to_device(np.array(targets[at : at + chunk], np.int32), hidden.device)
            parts.append(out := tokens.new_empty(len(tokens), SCORE_WORDS))
            logits = self.model.logits(hidden[at : at + len(tokens)])
            self.model.ops.score(logits, tokens, torch.full_like(tokens, top), out)
        return torch.cat(parts)
