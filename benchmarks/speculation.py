"""What drafts gain on real weights, through HTTP, for four kinds of prompt.

python -m benchmarks.speculation HuggingFaceTB/SmolLM2-360M-Instruct [server flags]

Replies are greedy, one at a time. One that repeats itself is left out, as it would flatter drafts.
"""

import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tests.api.harness import RealServer

_CODE = """def total_price(items, tax_rate):
    subtotal = 0
    for item in items:
        if item.quantity <= 0:
            raise ValueError("quantity must be positive")
        subtotal += item.price * item.quantity
    discount = 0.1 if subtotal > 100 else 0
    subtotal = subtotal * (1 - discount)
    return round(subtotal * (1 + tax_rate), 2)
"""
_NOTICE = (
    "The library will be closd on Monday while the heating is replaced. Books that are due that "
    "day may be returned on Tuesday without a fine. The reading room on the second floor stays "
    "shut untill the end of the month, and its newspapers have moved to the entrance hall. "
    "Members who have booked a desk there will be offered one in the basement."
)
_LOG = """09:14:02 INFO cache warmed with 1843 entries from the nightly snapshot
09:14:09 ERROR payment gateway timed out after 30 seconds for order 88412
09:15:31 INFO nightly report sent to the accounts mailbox
09:16:44 ERROR disk usage on the archive volume passed 95 percent
09:18:05 ERROR certificate for the partner portal expires in 2 days
"""
_STAFF = """Maria Okafor is the head of procurement in Rotterdam, at m.okafor@example.com.
Daniel Lindqvist is a network engineer in Gothenburg, at d.lindqvist@example.com.
Priya Raman is the payroll manager in Manchester, at p.raman@example.com.
"""
PROMPTS = {
    "editing": [
        f"Rename the variable subtotal to amount, and give the whole function.\n\n{_CODE}",
        f"Add type annotations to this function, and give it back in full.\n\n{_CODE}",
        f"Correct the spelling mistakes in this text, and change nothing else.\n\n{_NOTICE}",
    ],
    "extraction": [
        f"Copy out the lines of this log that contain ERROR.\n\n{_LOG}",
        f"Turn this log into a JSON list of objects with time, level and message.\n\n{_LOG}",
        f"Quote the sentences of this notice that name a day of the week.\n\n{_NOTICE}",
    ],
    "chat": [
        "Why is the sky blue?",
        "I have a free weekend and no money. What should I do?",
        "Tell me a short story about a lighthouse.",
    ],
}


def _records(subject: str, *names: str) -> tuple[str, dict[str, Any]]:
    """A prompt for a list of objects with these strings, and the field that enforces it."""
    properties = {name: {"type": "string"} for name in names}
    record = {"properties": properties, "required": names, "additionalProperties": False}
    schema = {"type": "array", "minItems": 1, "items": {"type": "object"} | record}
    prompt = f"Give a JSON list of objects with {', '.join(names)}, one for each {subject}"
    return prompt, {"structured_outputs": {"json": schema}}


CASES = {kind: [(prompt, {}) for prompt in prompts] for kind, prompts in PROMPTS.items()}
CASES["extraction under a schema"] = [
    _records(f"line of this log.\n\n{_LOG}", "time", "level", "message"),
    _records(f"sentence of this notice.\n\n{_NOTICE}", "topic", "sentence"),
    _records(f"person in this list.\n\n{_STAFF}", "name", "role", "office", "email"),
]


def repeats_itself(text: str) -> bool:
    words = text.split()
    runs = [tuple(words[at : at + 8]) for at in range(len(words) - 7)]
    return len(set(runs)) < 0.8 * len(runs)


def accepted(server: RealServer) -> float:
    return server.metrics()["draft_tokens_accepted_total"]


def ask(server: RealServer, prompt: str, fields: dict[str, Any]) -> tuple[str, int, float, float]:
    """The reply, its tokens, its steps, and the seconds from its first token to its last."""
    body = fields | {"messages": [{"role": "user", "content": prompt}], "temperature": 0}
    before, seconds = accepted(server), []
    for most in (1, 1, 200):  # the first fills the cache, and the second times what is left
        start = time.perf_counter()
        reply = server.http.post(
            "/v1/chat/completions", json=body | {"max_tokens": most}, timeout=600
        ).json()
        seconds.append(time.perf_counter() - start)
    tokens = reply["usage"]["completion_tokens"] - 1
    steps = tokens - (accepted(server) - before)
    return reply["choices"][0]["message"]["content"], tokens, steps, seconds[2] - seconds[1]


def main(model: str, *flags: str) -> None:
    with ExitStack() as stack:
        plain, drafting = (
            stack.enter_context(
                RealServer(model, Path(stack.enter_context(TemporaryDirectory())), *own)
            )
            for own in ((*flags, "--speculate", "0"), flags)
        )
        for kind, cases in CASES.items():
            pairs = [(ask(plain, *case), ask(drafting, *case)) for case in cases]
            kept = [pair for pair in pairs if not repeats_itself(pair[1][0])]
            same = sum(before[0] == after[0] for before, after in kept)
            (tokens, _, seconds), (new_tokens, steps, new_seconds) = (
                map(sum, zip(*(pair[side][1:] for pair in kept), strict=True)) for side in (0, 1)
            )
            print(
                f"{kind}: {new_tokens / steps:.2f} tokens a step, "
                f"{new_tokens / new_seconds / (tokens / seconds):.2f} times the speed, "
                f"{len(kept)} of {len(pairs)} replies counted, {same} identical",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
