"""Reads the scoring kernel's rows on the host."""

import numpy as np

from redshard_kernels.attention.base import Ints
from redshard_router.messages import MAX_TOP_LOGPROBS, Score

SCORE_WORDS = 2 + 2 * MAX_TOP_LOGPROBS


def read_scores(words: Ints, tops: list[int]) -> list[Score]:
    """One for each row whose number in `tops` is not negative."""
    most, floats = max(tops), words.view(np.float32)
    columns = (
        floats[:, 0],
        words[:, 1],
        words[:, 2:][:, :most],
        floats[:, 2 + MAX_TOP_LOGPROBS :][:, :most],
    )
    rows = zip(tops, *(column[: len(tops)].tolist() for column in columns), strict=True)
    return [
        Score(logprob, rank, ids[:top], logprobs[:top])
        for top, logprob, rank, ids, logprobs in rows
        if top >= 0
    ]
