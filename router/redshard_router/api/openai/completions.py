"""The reply of /v1/completions, which may echo the prompt."""

from collections.abc import Sequence
from functools import cached_property

from msgspec import Raw
from msgspec.structs import replace

from redshard_router.api.dialect import Json
from redshard_router.api.openai.logprobs import CompletionLogprobs
from redshard_router.api.openai.replies import OpenAiReply
from redshard_router.api.openai.schemas import CompletionBody
from redshard_router.api.types import Event, ScoredToken, Text
from redshard_router.messages import Score
from redshard_router.text.detokenizer import Detokenizer

_UNSCORED = Score(0.0, 1, [], [])


class CompletionReply(OpenAiReply[CompletionBody]):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    @cached_property
    def _offsets(self) -> list[int]:
        return [0] * len(self._requests)

    def _content(self, text: str | Raw) -> Json:
        return {"text": text}

    def _logprobs(self, event: Event) -> CompletionLogprobs:
        offsets, index = self._offsets, event.index
        logprobs, offsets[index] = self._writer.completion(event.scored, offsets[index])
        return logprobs

    def _open(self, event: Event, document: Json) -> Json:
        choice = self._choice(self._with_prompt(event) if self._body.echo else event)
        if self._body.echo and (logprobs := choice["logprobs"]):
            # Nothing predicts the prompt's first token.
            logprobs.token_logprobs[0] = logprobs.top_logprobs[0] = None
        return choice | self._about_prompt(event)

    def _with_prompt(self, event: Event) -> Event:
        ids = self._requests[event.index].prompt
        pieces = list(map(Detokenizer(self._writer.tokenizer.all_token_bytes, ()).feed, ids))
        prompt = self._asked.prompts[event.index // self._asked.n]
        if isinstance(prompt, Text) and self._asked.truncation is None:
            text = prompt.text
            _drop_leading(pieces, sum(map(len, pieces)) - len(text))
        else:
            text = "".join(pieces)

        scored: Sequence[ScoredToken] = ()
        if (count := self._asked.logprobs) is not None:
            scores = [
                Score(score.logprob, score.rank, score.top_ids[:count], score.top_logprobs[:count])
                for score in (_UNSCORED, *event.prompt_scores)
            ]
            scored = list(map(ScoredToken, ids, pieces, scores))
        return replace(event, text=text + event.text, scored=[*scored, *event.scored])


def _drop_leading(pieces: list[str], characters: int) -> None:
    """Take out what the tokenizer put before the text, such as BOS and a space."""
    for index, piece in enumerate(pieces):
        if characters <= 0:
            return
        pieces[index] = piece[characters:]
        characters -= len(piece)
