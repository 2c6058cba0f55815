"""A miniature template and a sample reply for each family, and ways to parse and compare."""

import json
from dataclasses import dataclass

from redshard_router.text.replies import ReplyParser, Terms, Tool, phase_after, recognise

# Holds what could be taken for the end of a string, a value, a call or a message.
FILE = (
    'é😀 "}]\\ \\" </tool_call> <tool_call>\n[TOOL_CALLS]a[ARGS]{ <|end|> </think>\n'
    "</parameter> and </function>\n\n"
)
WRITE = {"path": "a.py", "text": FILE, "mode": 420, "tags": ["</parameter></function>"]}
TOOLS = [
    Tool(
        "write",
        {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "text": {"type": "string"},
                "mode": {"type": "integer"},
                "tags": {"type": "array", "items": {"type": "string"}},
            },
        },
    ),
    Tool("now"),
]
_JSON = json.dumps(WRITE, ensure_ascii=False)
_XML = "".join(
    f"<parameter={key}>\n{value if isinstance(value, str) else json.dumps(value)}\n</parameter>\n"
    for key, value in WRITE.items()
)
THOUGHT = "Is 1 < 2?\n</thin air>"


@dataclass
class Family:
    template: str
    sample: str
    """A reply that calls `write` and then `now`."""
    reasoning: str = ""
    content: str = "On it."
    prompt: str = "assistant\n"

    def reply(self, tools=TOOLS, *, added=None, prompt=None, continued="", **options):
        form = recognise(self.template, added or {})
        phase = phase_after(form, self.prompt if prompt is None else prompt, continued)
        return Terms(form, phase, {tool.name: tool for tool in tools}, **options)


_LIST = f'[{{"name": "write", "arguments": {_JSON}, "id": "abcdef123"}}, {{"name": "now"}}]'
FAMILIES = {
    "hermes": Family(
        '<think>{{ m.why }}</think>{{ "<tool_call>{\\"arguments\\": " ~ c ~ "}</tool_call>" }}',
        f"<think>\n{THOUGHT}\n</think>\n\nOn it.\n"
        f'<tool_call>\n{{"name": "write", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
        THOUGHT,
    ),
    "xml": Family(
        "<tool_call><function={{ c.name }}><parameter={{ key }}></tool_call><think>\n",
        f"{THOUGHT}\n</think>\n\nOn it.\n\n"
        f"<tool_call>\n<function=write>\n{_XML}</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        THOUGHT,
        prompt="assistant\n<think>\n",
    ),
    "llama": Family(
        '<|start_header_id|>{"name": {{ c.name }}, "parameters": {{ c.arguments }} }',
        f'<|python_tag|>{{"type": "function", "name": "write", "parameters": {_JSON}}}; '
        '{"name": "now", "parameters": {}}',
        content="",
    ),
    "mistral": Family(
        "[THINK]{{ m.why }}[/THINK][TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments }}",
        f"[THINK]{THOUGHT}[/THINK]On it.[TOOL_CALLS]write[CALL_ID]abcdef123[ARGS]{_JSON}"
        "[TOOL_CALLS]now[ARGS]{}",
        THOUGHT,
    ),
    "mistral_list": Family("[TOOL_CALLS][{{ calls }}]", f"On it.[TOOL_CALLS]{_LIST}"),
    "mistral_spaced": Family("[TOOL_CALLS] [{{ calls }}]", f"On it.[TOOL_CALLS] {_LIST}"),
    "harmony": Family(
        "<|start|>{{ m.role }}<|channel|>final<|message|>{{ m.content }}<|end|>",
        f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.write <|constrain|>json"
        f"<|message|>{_JSON}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>",
        THOUGHT,
        prompt="<|start|>user<|message|>Hi<|end|><|start|>assistant",
    ),
    "plain": Family(
        "{{ m.role }}: {{ m.content }}",
        f'{{"name": "write", "arguments": {_JSON}}}\n{{"name": "now", "arguments": {{}}}}',
        content="",
    ),
}


def settled(parser, text=None):
    """The pieces that this text gives, or without one the end of the reply."""
    if text is None:
        parser.flush()
        return parser.take()
    has_pieces, pieces = parser.feed(text), parser.take()
    assert has_pieces == bool(pieces)
    return pieces


def parse(reply, chunks):
    """The pieces as (kind, text), with neighbours of one kind joined."""
    parser = ReplyParser(reply)
    joined = []
    for piece in [piece for chunk in [*chunks, None] for piece in settled(parser, chunk)]:
        assert piece.text
        if piece.kind == "arguments":
            assert joined[-1][0] in ("call", "arguments")
        if joined and joined[-1][0] == piece.kind != "call":
            joined[-1] = (piece.kind, joined[-1][1] + piece.text)
        else:
            joined.append((piece.kind, piece.text))
    return joined


def text_of(kind, pieces):
    return "".join(text for its_kind, text in pieces if its_kind == kind)


def calls_of(pieces):
    names = [text for kind, text in pieces if kind == "call"]
    arguments = [json.loads(text) for kind, text in pieces if kind == "arguments"]
    return list(zip(names, arguments, strict=True))
