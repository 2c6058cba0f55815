"""From a command line in our words, vLLM's or TGI's, and from variables, to `Settings`."""

import argparse
import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from redshard_router.settings import Settings
from redshard_server.cli.peers import TGI, VLLM, Rule
from redshard_server.flags import add_settings_flags
from redshard_server.logs import log_as_json

logger = logging.getLogger(__name__)

Values = dict[str, Any]
"""Some of the fields of `Settings`."""
Given = tuple[str, Rule, str]
"""A flag or variable of TGI's or vLLM's, its rule and its value."""

_RULES = TGI | VLLM


class UsageError(Exception):
    """The arguments are wrong. The message names the flag or variable, and quotes no secret."""


class Arguments:
    def __init__(self, words: Sequence[str]) -> None:
        self._parser = _build_parser()
        self._ignored: list[str] = []
        own, self._foreign = _split(words)
        self._flags = {word.partition("=")[0] for word in own} | {g[0] for g in self._foreign}
        self._own = self._parse(own, {})
        model = self._own.pop("positional", None)
        if model and self._own.setdefault("model", model) != model:
            raise UsageError("the model is given twice, as MODEL and with --model")

    @property
    def names_a_model(self) -> bool:
        """As MODEL or with --model, neither of which TGI has."""
        return "model" in self._own

    def settings(
        self, environ: Mapping[str, str], *, tgi_variables: bool = False, **defaults: Any
    ) -> Settings:
        """Our own flags win over translated ones, those over variables, and all over `defaults`."""
        variables = self._variables(environ, _RULES if tgi_variables else VLLM)
        values = defaults | self._translate(variables) | self._translate(self._foreign) | self._own
        if not values.get("model") and "model" not in defaults:
            others = ", --model-id or MODEL_ID" if tgi_variables else ""
            raise UsageError(f"no model is named; give MODEL before the flags, or --model{others}")
        settings = msgspec.convert(values, Settings)
        _check(settings)
        if settings.json_output:
            log_as_json()
        if self._ignored:
            logger.info("These have no effect here: %s", ", ".join(dict.fromkeys(self._ignored)))
        return settings

    def _variables(self, environ: Mapping[str, str], rules: Mapping[str, Rule]) -> Iterable[Given]:
        """A variable whose flag is given counts as unset."""
        for key, rule in rules.items():
            name = key.removeprefix("--").replace("-", "_").upper() if key in TGI else key
            flag = "--" + name.removeprefix("VLLM_").lower().replace("_", "-")
            is_set = name in environ if rule.reads_empty else environ.get(name)
            if is_set and name[0].isalpha() and flag not in self._flags:
                yield name, rule, environ[name]

    def _translate(self, given: Iterable[Given]) -> Values:
        values: Values = {}
        for name, rule, text in given:
            is_the_default = name == "--tokenizer" and text == self._own.get("model")
            try:
                words = [] if is_the_default else rule.translate(text)
            except argparse.ArgumentTypeError as error:
                raise UsageError(f"{name} is refused: {error}") from None
            if words:
                values = self._parse(words, values, blame=name)
            else:
                self._ignored.append(name)
        return values

    def _parse(self, words: Sequence[str], earlier: Values, blame: str | None = None) -> Values:
        try:
            parsed, unknown = self._parser.parse_known_args(words, argparse.Namespace(**earlier))
        except argparse.ArgumentError as error:
            raise UsageError(f"{blame or error.argument_name}: {error.message}") from None
        # Values are left out, since one may be the key that a misspelt flag was given.
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("--")]:
            raise UsageError(f"unknown flag: {', '.join(flags)}")
        if unknown:
            raise UsageError("an argument is neither MODEL, a known flag nor the value of one")
        return vars(parsed)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="redshard {serve,tune}",
        usage="%(prog)s MODEL [flags]",
        epilog="docs/migrating.md tells what becomes of vLLM's and TGI's other flags.",
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument(
        "positional",
        nargs="?",
        default=argparse.SUPPRESS,
        metavar="MODEL",
        help="a hub id, a folder or a GGUF file",
    )
    add_settings_flags(parser)
    return parser


def _split(words: Sequence[str]) -> tuple[list[str], list[Given]]:
    """Our own arguments, with dashes for underscores, and the flags that the table knows."""
    own, foreign, rest = list[str](), list[Given](), deque(words)
    while rest:
        # vLLM takes -O3 for -O=3, and --flag.key=value for one key of a JSON object.
        name, equals, text = re.sub(r"^-O(?=\d)", "-O=", rest.popleft()).partition("=")
        if not name.startswith("-"):
            own.append(name + equals + text)
            continue
        name = name.replace("_", "-") if name.startswith("--") else name
        key = name.partition(".")[0]
        if not (rule := _RULES.get(key.replace("--no-", "--", 1))):
            own.append(name + equals + text)
            continue
        if rule.arity == "switch":
            text = "false" if key.startswith("--no-") else text or "true"
        elif not equals:
            if not rest or rest[0].startswith("--"):
                raise UsageError(f"{key} needs a value")
            text = rest.popleft()
        while rule.arity == "values" and rest and not rest[0].startswith("-"):
            text += f" {rest.popleft()}"
        foreign.append((key, rule, text))
    return own, foreign


def _check(settings: Settings) -> None:
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise UsageError("--ssl-keyfile needs --ssl-certfile")
    names = Counter(module.partition("=")[0] for module in settings.lora_modules)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise UsageError(f"--lora-modules has more than one adapter named {repeated[0]}")
    prompt, context = settings.max_input_tokens, settings.max_model_len
    if prompt and context and prompt >= context:
        raise UsageError(
            f"--max-input-tokens is {prompt}, and must be below the total of {context}"
        )
