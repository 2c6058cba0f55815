"""vLLM's /tokenize and /detokenize."""

from pydantic import ConfigDict
from starlette.responses import Response

from redshard_router.api.dialect import Json, json_response
from redshard_router.api.fields import Schema, TokenIds
from redshard_router.api.openai.conversation import Conversation
from redshard_router.api.service import Service
from redshard_router.api.types import ApiError, Text
from redshard_router.api.unsupported import refuse_unsupported


class _TokenizeBody(Schema):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    return_token_strs: bool | None = None


class _TextBody(_TokenizeBody):
    prompt: str
    add_special_tokens: bool | None = None

    def translate(self) -> Text:
        return Text(self.prompt, self.add_special_tokens is not False)


class _ChatBody(Conversation, _TokenizeBody):
    pass


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: TokenIds


async def tokenize(service: Service, fields: Json) -> Response:
    body = (_ChatBody if "messages" in fields else _TextBody).model_validate(fields)
    refuse_unsupported(body.model_extra or {})
    service.check_model(body.model)
    prompt = body.chat() if isinstance(body, _ChatBody) else body.translate()

    def answer() -> Response:
        ids = service.prompts.encode(prompt)
        spellings = [*map(service.tokenizer.spelling, ids)] if body.return_token_strs else None
        sizes = {"count": len(ids), "max_model_len": service.limits.max_model_len}
        return json_response(sizes | {"tokens": ids, "token_strs": spellings})

    return await service.prompts.run([prompt], answer)


async def detokenize(service: Service, body: DetokenizeBody) -> Response:
    service.check_model(body.model)

    def answer() -> Response:
        ids = service.prompts.encode(body.tokens)
        return json_response({"prompt": service.tokenizer.decode(ids)})

    try:
        return await service.prompts.run([body.tokens], answer)
    except ApiError as error:
        raise error.renamed({"prompt": "tokens"}) from error
