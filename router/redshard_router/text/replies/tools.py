"""A tool, and what its JSON schema says about its parameters. Schemas may be malformed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]

# Keywords that say more about a value than its type, its length or a list of choices.
_RULES = frozenset(
    {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "pattern", "format", "patternProperties"}
    | {"minProperties", "maxProperties", "propertyNames", "dependencies", "dependentRequired"}
    | {"dependentSchemas"}
)
_SHAPES = _RULES | {"type", "enum", "const", "minLength", "maxLength"}
_TYPE_NAMES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
_MAX_BRANCHES = 64
_MAX_ENTRIES = 8192
"""Bounds the keys, items and letters that are read for one parameter, between two tokens."""


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema | None = None
    """The JSON schema of its arguments. None means that it takes none."""
    description: str = ""
    strict: bool = False
    """Whether calls must match the schema even when the model is free not to make one."""

    def schema(self) -> Schema:
        """What forced arguments must match: an object, without parameters of the model's own."""
        schema = {**(self.parameters or {"properties": {}}), "type": "object"}
        return schema | {"additionalProperties": False} if self.is_flat() else schema

    def is_flat(self) -> bool:
        """Whether any choice of its listed parameters that has the required ones is valid."""
        schema = self.parameters or {"properties": {}}
        listed, required = schema.get("properties"), schema.get("required", [])
        return (
            isinstance(listed, dict)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in listed for key in required)
            and schema.get("additionalProperties", False) is False
            and _SHAPES.intersection(schema) <= {"type"}
        )

    def branches(self, key: str) -> list[Schema]:
        """The alternatives for one parameter, with local references and unions unfolded.

        Where there are too many to read, the one alternative is a schema that says nothing.
        """
        pending = [_follow(self.parameters, ["properties", key])]
        found: list[Schema] = []
        entries = 0
        for _ in range(_MAX_BRANCHES):
            schema = pending.pop()
            schema = schema if isinstance(schema, dict) else {}
            shapes = [(word, schema[word]) for word in _SHAPES if word in schema]
            entries += len(schema) + sum(len(v) for _, v in shapes if isinstance(v, list | str))
            if entries > _MAX_ENTRIES:
                break
            match shapes:
                case [("$ref", str(target))] if target.startswith("#/"):
                    pending.append(_follow(self.parameters, target.split("/")[1:]))
                case [("anyOf", [_, *_] as options) | ("allOf", [_] as options)]:
                    pending.extend(options)
                case _:
                    found.append(schema)
            if not pending:
                return found
        return [{}]


def types_of(branches: Sequence[Schema]) -> set[str]:
    """The JSON types that a parameter can have, with integers as numbers. Empty if unknown."""
    types: set[str] = set()
    for schema in branches:
        stated = schema.get("type", [])
        names = stated if isinstance(stated, list) else [stated]
        allowed = {"number" if name == "integer" else name for name in names if type(name) is str}
        if (choices := choices_of(schema)) is not None:
            chosen = {_TYPE_NAMES.get(type(choice), "number") for choice in choices}
            allowed = allowed & chosen if allowed else chosen
        if not allowed:
            return set()
        types |= allowed
    return types


def choices_of(schema: Schema) -> list[Any] | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    return choices if isinstance(choices, list) else None


def is_text(branches: Sequence[Schema]) -> bool:
    """Whether a parameter is a string, or null, with no rule beyond its length or its choices."""
    return types_of(branches) - {"null"} == {"string"} and all(map(_RULES.isdisjoint, branches))


def describe_tools(tools: Sequence[Tool]) -> str:
    """System text that introduces tools to a model whose template does not."""
    listed = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters or {}}
        for tool in tools
    ]
    return "\n".join(
        [
            "You can call these functions:",
            *(json.dumps(tool, ensure_ascii=False) for tool in listed),
            'To call one, reply with {"name": <its name>, "arguments": <a JSON object>}.',
        ]
    )


def _follow(schema: object, path: Sequence[str]) -> object:
    for step in path:
        schema = schema.get(step) if isinstance(schema, dict) else None
    return schema
