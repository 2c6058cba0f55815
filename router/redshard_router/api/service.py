"""Admission: from a dialect's request to a generation that the engine is working on."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from starlette.types import Scope

from redshard_router.api.adapters import Adapters
from redshard_router.api.chats import ChatRenderer
from redshard_router.api.choice import Choice
from redshard_router.api.constraints import ConstraintCompiler
from redshard_router.api.engine_client import EngineClient
from redshard_router.api.generation import Generation
from redshard_router.api.intake import ARRIVED
from redshard_router.api.journal import Journal
from redshard_router.api.metrics import Metrics
from redshard_router.api.prompts import PromptBuilder
from redshard_router.api.requests import RequestBuilder
from redshard_router.api.types import ApiError, GenerationRequest
from redshard_router.messages import Adapter, Ready, Request
from redshard_router.settings import Settings
from redshard_router.text.defaults import GenerationDefaults
from redshard_router.text.grammars import Constraint, GrammarChecker
from redshard_router.text.replies import ReplyParser, Terms
from redshard_router.text.tokenizer import Tokenizer

# TGI takes any name. Its users write "tgi", and huggingface_hub sends "dummy" to a URL.
_PLACEHOLDER_MODELS = (None, "", "tgi", "dummy")


class Service:
    """Everything that a route needs."""

    def __init__(
        self,
        *,
        settings: Settings,
        folder: Path,
        tokenizer: Tokenizer,
        chats: ChatRenderer,
        defaults: GenerationDefaults,
        eos: frozenset[int],
        engine: EngineClient,
        limits: Ready,
        metrics: Metrics,
        adapters: Adapters,
    ) -> None:
        self.settings = settings
        self.folder = folder
        self.model_names = settings.served_model_name or (settings.model,)
        self.model_name = self.model_names[0]
        self.tokenizer = tokenizer
        self.engine = engine
        self.limits = limits
        self.metrics = metrics
        self.adapters = adapters
        adapters.bind(limits)
        self.journal = Journal(settings)
        self.chats = chats
        self.prompts = PromptBuilder(tokenizer, chats, limits, settings.max_input_tokens)
        self._marker_bytes = tokenizer.token_bytes_showing(chats.form.tokens.values())
        self._requests = RequestBuilder(defaults, eos, limits)
        checker = GrammarChecker(folder, limits.vocab_size, self._requests.eos)
        self._constraints = ConstraintCompiler(checker)

    def check_model(self, name: str | None) -> Adapter | None:
        """Returns the adapter that the name chooses, if it chooses one."""
        if offered := self.adapters.offered.get(name or ""):
            return offered.adapter
        if name in self.model_names or name in _PLACEHOLDER_MODELS:
            return None
        others = " and the adapters in /v1/models" if self.adapters.offered else ""
        raise ApiError(404, f"this server has only the model {self.model_name}{others}", "model")

    @asynccontextmanager
    async def generate(self, asked: GenerationRequest, scope: Scope) -> AsyncIterator[Generation]:
        """Start every choice, or none and raise `ApiError`. Leaving the block aborts open ones."""
        try:
            requests, terms = await self._admit(asked)
        except asyncio.CancelledError:
            self.metrics.outcomes["abort"] += 1
            self.journal.refused(scope, "abort")
            raise
        except ApiError as error:
            raise error.renamed(asked.field_names) from error
        model = adapter.name if (adapter := requests[0].adapter) else self.model_name
        generation = Generation(asked, requests, model, scope[ARRIVED])
        spelt = self._marker_bytes if terms else self.tokenizer.token_bytes
        if not asked.skip_special_tokens:
            spelt = self.tokenizer.all_token_bytes
        parsers = [ReplyParser(terms) if terms else None for _ in requests]
        self.engine.submit(
            [Choice(generation, i, spelt, p, self.metrics) for i, p in enumerate(parsers)]
        )
        try:
            yield generation
        finally:
            for request in requests:
                self.engine.abort(request.id)
            self.journal.ended(scope, generation)

    async def _admit(self, asked: GenerationRequest) -> tuple[list[Request], Terms | None]:
        """The engine's requests, and how to read the replies if they need parsing."""
        adapter = self.check_model(asked.model)
        self._requests.check(asked)
        self.engine.check_room()
        prompts, text = await self.prompts.build(asked)
        grammar = await self._compile(asked, asked.constraint) if asked.constraint else None
        terms = None
        if (chat := asked.chat) and self.chats.is_parsed(chat):
            terms = self.chats.terms(chat, text, grammar)
            if not terms.is_free:
                grammar = await self._compile(
                    asked, Constraint("reply", terms, asked.grammar_field)
                )
        return self._requests.build(asked, prompts, grammar, adapter), terms

    async def _compile(self, asked: GenerationRequest, constraint: Constraint) -> str:
        self._requests.check_constrained(asked, constraint.field)
        return await self._constraints.compile(constraint)
