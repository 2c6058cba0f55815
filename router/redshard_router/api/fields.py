"""The parts of request bodies that several dialects share."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    Strict,
    model_validator,
)
from pydantic_core import PydanticCustomError

from redshard_router.api.requests import MAX_N
from redshard_router.api.types import ApiError
from redshard_router.messages import MAX_TOP_LOGPROBS
from redshard_router.text.conversations import shallow
from redshard_router.text.grammars import Constraint

MAX_MESSAGES = 16384
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
ANY_OBJECT = {"type": "object"}
_FIELDS_NOT_VARIABLES = (
    "messages",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
)


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number")
    return value


# vLLM takes 5.0 and "5" for 5, and sliders and environment variables give just those.
_Number = TypeVar("_Number")
Loose = Annotated[_Number, Strict(False), BeforeValidator(_no_boolean)]

# `fail_fast` keeps a long list of bad items from becoming a long list of errors.
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
Count = Loose[Annotated[int, Field(ge=0, le=2**31 - 1)]]
TokenCount = Loose[Annotated[int, Field(ge=1, le=2**31 - 1)]]
ChoiceCount = Loose[Annotated[int, Field(ge=1, le=MAX_N)]]
TopCount = Loose[Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]]
Temperature = Loose[Annotated[float, Field(ge=0, le=100)]]
TopP = Loose[Annotated[float, Field(gt=0, le=1)]]
RepetitionPenalty = Loose[Annotated[float, Field(ge=0.01, le=100)]]
Penalty = Loose[Annotated[float, Field(ge=-2, le=2)]]
Seed = Loose[Annotated[int, Field(ge=-(2**63), lt=2**64)]]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
JsonObject = Annotated[dict[str, Any], AfterValidator(shallow)]
JsonSchema = dict[str, Any] | str
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_Item = TypeVar("_Item")
# pydantic holds the GIL until it calls Python, which would pause the loop for a whole long list.
_Yielding = Annotated[_Item, AfterValidator(lambda item: item)]
Items = Annotated[list[_Yielding[_Item]], Field(fail_fast=True)]
Turns = Annotated[
    list[_Yielding[_Item]], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Variant(Schema):
    """An object whose `type` says which fields it must have.

    Unlike a union of schemas, it reports a fault under the path that the client wrote.
    """

    needs: ClassVar[dict[str, tuple[str, ...]]]
    type: str

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name in self.needs.get(self.type, ()):
            if name not in self.model_fields_set:
                facts = {"kind": self.type, "name": name}
                raise PydanticCustomError("incomplete", "the type {kind} needs {name}", facts)
        return self


class TemplateFields(Schema):
    chat_template_kwargs: JsonObject | None = None

    def variables(self) -> dict[str, Any]:
        variables = dict(self.chat_template_kwargs or {})
        for name in _FIELDS_NOT_VARIABLES:
            if name in variables:
                raise ApiError(400, f"{name} is a field of the request", "chat_template_kwargs")
        return variables


class OutputFormat(Schema):
    """OpenAI's `response_format`, and TGI's `grammar`, which TGI takes under both names."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: dict[str, Any] | None = None
    value: JsonSchema | None = None
    bare_schema: JsonSchema | None = Field(None, alias="schema")
    name: str | None = None

    def constraint(self, field: str, whitespace: str | None = None) -> Constraint | None:
        given = [v for v in (self.json_schema, self.value, self.bare_schema) if v is not None]
        if self.type == "text":
            if given:
                raise ApiError(400, "the type text takes no schema", field)
            return None
        if self.type == "json_object" and not given:
            return Constraint("json", ANY_OBJECT, field, whitespace)
        if len(given) != 1:
            raise ApiError(400, "it needs exactly one of json_schema and value", field)

        source: Any = given[0]
        if self.type == "regex":
            if not isinstance(source, str):
                raise ApiError(400, "a regex must be a string", field)
            return Constraint("regex", source, field)
        if self.json_schema is not None or (self.type == "json_schema" and self.value is not None):
            # These forms wrap the schema, to give it a name.
            source = source.get("schema") if isinstance(source, dict) else None
            if source is None:
                raise ApiError(400, 'the schema must stand under the key "schema"', field)
        return Constraint("json", source, field, whitespace)
