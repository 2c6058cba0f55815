"""From the last layer's output to drawn tokens and log-probabilities."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redshard_kernels.rows import Picks, Rows
from redshard_kernels.twin_sampling import Part
from redshard_server.models.base import Model
from redshard_server.worker.scores import SCORE_WORDS
from redshard_server.worker.transfer import to_device


class Head:
    """Where ranks share the vocabulary, each finds its own best token, and only those travel.

    Top-k, top-p, min-p and scores need whole rows, so a step that has any of them gathers.
    """

    def __init__(self, model: Model, rows: Rows, vocab: int) -> None:
        """Only the first `vocab` tokens are ever drawn."""
        self.model, self.rows, self.vocab = model, rows, vocab
        place, own = model.place, model.vocabulary
        ranks = 1 if own.size == own.whole else place.ranks
        self._shares = [replace(place, rank=r, ranks=ranks).share(own.whole) for r in range(ranks)]
        self._part = Part(own.start, max(share.size for share in self._shares), place.gather)
        apart = place.last and 0 < self._shares[-1].start < vocab
        self.routes = (True, False) if apart else (True,)
        """The values of `gather` that `draw` takes."""

    def logits(self, hidden: Tensor, gather: bool) -> Tensor:
        return self._all_logits(hidden) if gather else self.model.logits(hidden)

    def draw(
        self,
        logits: Tensor,
        picks: Picks,
        tops: Tensor,
        drawn: Tensor,
        scores: Tensor,
        gather: bool,
    ) -> None:
        """As `TorchOps.sample` and `score`. It may be captured in a graph."""
        ops = self.model.ops
        if gather:
            ops.sample(logits[:, : self.vocab], self.rows, picks, drawn)
            ops.score(logits, drawn, tops, scores)
        else:
            own = logits[:, : self.vocab - self._part.first]
            ops.sample(own, self.rows, picks, drawn, self._part)

    def score_prompt(self, hidden: Tensor, targets: list[int], top: int, chunk: int) -> Tensor:
        """Takes `chunk` tokens at a time, so that their logits need no more memory than a draw."""
        parts = []
        for at in range(0, len(targets), chunk):
            tokens = to_device(np.array(targets[at : at + chunk], np.int32), hidden.device)
            parts.append(out := tokens.new_empty(len(tokens), SCORE_WORDS))
            logits = self._all_logits(hidden[at : at + len(tokens)])
            self.model.ops.score(logits, tokens, torch.full_like(tokens, top), out)
        return torch.cat(parts)

    def _all_logits(self, hidden: Tensor) -> Tensor:
        logits, widest = self.model.logits(hidden), self._part.widest
        if len(self._shares) == 1:
            return logits
        if self.model.vocabulary.whole == widest * len(self._shares):
            return self._part.gather(logits)
        padded = self._part.gather(F.pad(logits, (0, widest - logits.shape[1]))).split(widest, 1)
        return torch.cat([p[:, : s.size] for p, s in zip(padded, self._shares, strict=True)], 1)
