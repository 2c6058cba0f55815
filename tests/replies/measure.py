"""Prints what the parser costs for each token. Run as `python -m tests.replies.measure`."""

import time

from redshard_router.text.replies import ReplyParser
from tests.replies.families import FAMILIES

PROSE = [" the", " quick", " brown", " fox", ",", " which", " jumps", " over", " it", ".\n"]
CODE = ["def", " f", "(x", "):\\n", "   ", " return", ' \\"', "a", '\\"', "\\n"]
CASES = {
    "content": ("hermes", "", PROSE),
    "reasoning": ("hermes", "<think>", PROSE),
    "JSON arguments": ("hermes", '<tool_call>{"name": "write", "arguments": {"text": "', CODE),
    "XML arguments": ("xml", "<tool_call><function=write><parameter=text>\n", PROSE),
    "nothing but opening markers": ("hermes", "", ["<tool_call>"]),
}


def microseconds(family, start, tokens):
    parser = ReplyParser(FAMILIES[family].reply(prompt=""))
    parser.feed(start)
    began = time.process_time()
    for token in tokens:
        if parser.feed(token):
            parser.take()
    parser.flush()
    return (time.process_time() - began) / len(tokens) * 1e6


if __name__ == "__main__":
    for name, (family, start, words) in CASES.items():
        for count in (4_000, 40_000):
            tokens = words * (count // len(words))
            best = min(microseconds(family, start, tokens) for _ in range(5))
            print(f"{name}, {count} tokens: {best:.2f} µs a token")
