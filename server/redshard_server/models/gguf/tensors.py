"""The tensors of a GGUF model, under Transformers' names and in its order of rows."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind
from torch import Tensor

from redshard_router.settings import StartupError
from redshard_router.text.gguf_header import Entry, read_header
from redshard_server.models.config import ModelConfig
from redshard_server.models.formats.base import Block, Coded, Format
from redshard_server.models.formats.stored import Stored, upload
from redshard_server.models.gguf.blocks import DECODERS, FLOATS
from redshard_server.models.weight_files import gguf_parts

_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    **{f"ffn_{name}_exps": f"mlp.experts.*.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_SANDWICH = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class Mapped(NamedTuple):
    kind: Kind
    data: Tensor
    """Floats, or else the bytes of each row."""


def map_tensors(path: Path, first: dict[str, Entry]) -> dict[str, Mapped]:
    """By the file's own names, from every part of a split model. Nothing is read yet."""
    mapped: dict[str, Mapped] = {}
    for part in map(path.with_name, gguf_parts(path.name)):
        entries = first if part == path else read_header(part)[1]
        file = torch.from_file(str(part), shared=False, size=part.stat().st_size, dtype=torch.uint8)
        mapped |= {name: _map(part, file, name, entry) for name, entry in entries.items()}
    return mapped


def _map(path: Path, file: Tensor, name: str, entry: Entry) -> Mapped:
    if entry.kind not in (known := FLOATS.keys() | DECODERS.keys()):
        found = next((kind.name for kind in Kind if kind == entry.kind), entry.kind)
        raise StartupError(
            f"{path}: {name} has type {found}, which is not supported; these are: "
            + ", ".join(kind.name for kind in sorted(known))
        )
    kind, (*rows, columns) = Kind(entry.kind), entry.shape or (1,)
    weights, size = GGML_QUANT_SIZES[kind]
    shape = (*rows, columns // weights * size)
    if (end := entry.offset + math.prod(shape)) > len(file) or entry.offset % 4:
        raise StartupError(f"{path} is damaged or incomplete: it ends before {name} does")
    data = file[entry.offset : end].view(shape)
    return Mapped(kind, data.view(FLOATS.get(kind, torch.uint8)))


def as_checkpoint(
    mapped: dict[str, Mapped], config: ModelConfig, paired: bool
) -> tuple[dict[str, Tensor], Format]:
    """If `paired`, the two numbers that RoPE turns together are neighbours in the file."""
    tensors, coded = {}, {}
    for name, kind, data in _renamed(mapped, config):
        order = torch.arange(len(data))
        if turned := paired and (".q_proj." in name or ".k_proj." in name):
            size, half = config.heads.size, config.heads.size // 2
            order = order // size * size + order % half * 2 + order % size // half
        if kind in DECODERS:
            coded[name] = kind, order
        tensors[name] = data[order] if turned and kind in FLOATS else data
    return tensors, _Blocks(coded)


class _Blocks(Format):
    def __init__(self, coded: dict[str, tuple[Kind, Tensor]]) -> None:
        """For each quantised matrix, its type, and where in the file each of its rows is."""
        self._coded = coded
        self.schemes = list(dict.fromkeys(DECODERS[kind][0] for kind, _ in coded.values()))

    def matrix(self, stored: Stored, module: str, outputs: int, inputs: int) -> Coded | None:
        if (name := f"{module}.weight") not in self._coded:
            return None
        kind, order = self._coded[name]
        (scheme, decode), (weights, size) = DECODERS[kind], GGML_QUANT_SIZES[kind]
        data = stored.claim(name, [outputs, -(-inputs // weights) * size], [torch.uint8])

        def read(rows: slice, columns: slice, device: torch.device) -> Block:
            held = upload(data.index_select(0, order[rows]), device)
            codes, *rest = (
                part.reshape(len(held), -1)
                for part in decode(held.view(-1, size))
                if part is not None
            )
            return Block(codes[:, columns], *rest)

        return Coded(scheme, read)


def _renamed(mapped: dict[str, Mapped], config: ModelConfig) -> Iterator[tuple[str, Kind, Tensor]]:
    """A tensor that has no place keeps its name, and is refused under it."""
    inner = _INNER | (_SANDWICH if config.sandwich else {})
    if config.stacked:
        inner["ffn_up"] = "mlp.gate_up_proj"
    for name, (kind, data) in mapped.items():
        match name.split("."):
            case [module, role] if module in _OUTER:
                name = f"{_OUTER[module]}.{role}"
            case ["blk", layer, module, role] if module in inner:
                name = f"model.layers.{layer}.{inner[module]}.{role}"
        if "*" in name:
            yield from ((name.replace("*", str(n)), kind, each) for n, each in enumerate(data))
        else:
            yield name, kind, data
