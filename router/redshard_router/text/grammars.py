"""From what a client asks of the output's form to a grammar that llguidance is known to enforce."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, to_builtins

MAX_SOURCE_CHARACTERS = 1 << 20
COMPILE_SECONDS = 5

ConstraintKind = Literal["json", "regex", "choice", "grammar", "reply"]


class Constraint(Struct, frozen=True):
    kind: ConstraintKind
    source: Any
    """A JSON schema or its text, a regex, a list of strings, a grammar in Lark or GBNF, or the
    `Terms` of a whole reply."""
    field: str
    """The client's name for it, for error messages."""
    whitespace: str | None = None
    """A regex for the gaps in JSON. Empty allows none, and None a space or an indented line."""

    def as_job(self) -> str:
        """One line for a `GrammarChecker`, equal for equal constraints."""
        source = self.source
        try:
            if not isinstance(source, str):
                source = json.dumps(source, default=to_builtins)
        except RecursionError as error:
            raise GrammarRefusal("it is nested too deeply") from error
        return json.dumps([self.kind, bounded(source), self.whitespace])


class GrammarRefusal(Exception):
    """The constraint cannot be enforced."""


def bounded(source: str) -> str:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise GrammarRefusal(f"it is over {MAX_SOURCE_CHARACTERS} characters")
    return source


class GrammarChecker(threading.local):
    """Compiles in a child process: one for each calling thread, started on first use.

    Some grammars overflow llguidance's stack, and others take minutes or gigabytes to write out
    or to compile. A thread could survive none of that, and the engine must never meet them.
    """

    def __init__(
        self, folder: Path, vocab_size: int, eos: Collection[int], seconds: int = COMPILE_SECONDS
    ) -> None:
        self._setup = json.dumps([os.fspath(folder), vocab_size, sorted(eos), seconds])
        self._seconds = seconds
        self._process: subprocess.Popen[str] | None = None

    def compile(self, job: str) -> str:
        """The grammar for `Request.grammar`. This blocks."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        if not (answer := self._ask(job)):
            raise GrammarRefusal(
                f"it is nested too deeply, or too large to compile in {self._seconds} seconds"
            )
        grammar, fault = json.loads(answer)
        if fault is not None:
            raise GrammarRefusal(fault)
        return str(grammar)

    def _start(self) -> None:
        # It leaves when its input closes. Its errors may quote a client, so they are not logged.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "redshard_router.text.grammar_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,
        )
        if not self._ask(self._setup):
            raise GrammarRefusal("llguidance cannot load this model's tokenizer")

    def _ask(self, line: str) -> str:
        """The answer, which is empty if the process died."""
        process = self._process
        assert process and process.stdin and process.stdout
        print(line, file=process.stdin, flush=True)
        if not (answer := str(process.stdout.readline())):
            process.communicate()
        return answer
