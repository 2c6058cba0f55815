"""Writes checkpoints and adapters with random weights, as fast as the disk takes them."""

import itertools
import json
import math
import os
import random
import string
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.sweep.cases import Case, Config
from redshard_kernels.twins import TorchOps
from redshard_server.bench.prompts import WORDS
from redshard_server.models.config import parse_config
from redshard_server.models.formats.detect import read_format
from redshard_server.models.formats.stored import Stored
from redshard_server.models.llama import Llama
from redshard_server.models.place import Place
from redshard_server.models.weights import Weights

_PERIOD = 1_000_003
"""Values repeat after this many. It is prime, so no two rows of a matrix are alike."""
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
_DTYPES = {
    torch.bfloat16: "BF16", torch.float16: "F16", torch.int32: "I32", torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
}  # fmt: skip
_RANK = 16


class Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Listing(Stored):
    """An empty checkpoint, which notes what the model asks of it."""

    def __init__(self) -> None:
        super().__init__({})
        self.entries: dict[str, Entry] = {}

    def claim(self, name: str, *form: Any) -> torch.Tensor:
        tensor = super().claim(name, *form)
        narrowed = tensor.dtype == torch.float16 and "scale" not in name
        self.entries[name] = Entry(
            tuple(tensor.shape), torch.bfloat16 if narrowed else tensor.dtype
        )
        return tensor


def list_tensors(config: Config, folder: Path | None = None) -> dict[str, Entry]:
    """In the format that the folder's config names, or else unquantised."""
    weights = Weights({}, torch.bfloat16, torch.device("meta"), folder and read_format(folder))
    weights.stored = listing = _Listing()
    Llama(parse_config(config, "the sweep"), weights, TorchOps(), Place())
    return listing.entries


def write_model(case: Case, folder: Path) -> Path:
    """Returns what to serve."""
    config = case.config
    if case.gguf:
        return _write_gguf(config, case.gguf, folder / "model.gguf")
    (folder / "config.json").write_text(json.dumps(config | case.disguise))
    entries, given = list_tensors(config, folder), {}
    if (options := config.get("quantization_config", {})).get("desc_act"):
        for name in [name for name in entries if name.endswith("qweight")]:
            inputs, name = entries[name].shape[0] * 8, name.replace("qweight", "g_idx")
            entries[name] = Entry((inputs,), torch.int32)
            order = np.random.default_rng(0).permutation(inputs).astype(np.int32)
            given[name] = (order // options["group_size"]).tobytes()
    _write_safetensors(folder / "model.safetensors", entries, given)

    tokens, merges = _vocabulary(config["vocab_size"])
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"eos_token": tokens[0], "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    return folder


def write_adapters(case: Case, folder: Path) -> list[Path]:
    """Each covers every projection. They differ in their scale alone."""
    entries = {}
    for name, (shape, dtype) in list_tensors(case.config).items():
        if name.endswith("_proj.weight"):
            module = f"base_model.model.{name.removesuffix('.weight')}"
            entries[f"{module}.lora_A.weight"] = Entry((_RANK, shape[1]), dtype)
            entries[f"{module}.lora_B.weight"] = Entry((shape[0], _RANK), dtype)
    _write_safetensors(shared := folder / "adapter", entries, {})
    adapters = [folder / f"adapter-{n}" for n in range(case.adapters)]
    for n, adapter in enumerate(adapters):
        adapter.mkdir()
        options = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK + n}
        (adapter / "adapter_config.json").write_text(json.dumps(options))
        os.link(shared, adapter / "adapter_model.safetensors")
    return adapters


@cache
def _vocabulary(size: int) -> tuple[list[str], list[tuple[str, str]]]:
    """Bytes and short words, among them those that prompts are made of."""
    tokens = ["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    spelt = (itertools.product(string.ascii_lowercase, repeat=length) for length in range(1, 5))
    words = [word[1:end] for word in WORDS for end in range(2, len(word) + 1)]
    words += map("".join, itertools.islice(itertools.chain(*spelt), size))
    words = [f"Ġ{word}" for word in dict.fromkeys(words)][: size - len(tokens)]
    return tokens + words, [(word[:-1], word[-1]) for word in words]


def _spread(name: str, dtype: torch.dtype) -> tuple[float, float]:
    """Mean and deviation. A token outweighs what layers add, so tokens go to unlike experts."""
    if name.endswith("qzeros"):
        return 0x77777777, 0
    if "scale" in name:
        return (119, 0) if dtype == torch.uint8 else (0.002, 0.0002)
    if "norm" in name:
        return 1, 0
    usual = 5 if dtype == torch.float8_e4m3fn else 0.01
    return 0, 1 if "embed" in name else 0.06 if "lm_head" in name else usual


@cache
def _values(dtype: torch.dtype, mean: float, deviation: float) -> memoryview:
    """Two periods of them."""
    if dtype.is_floating_point or not deviation:
        values = (torch.randn(_PERIOD, dtype=torch.float64) * deviation + mean).to(dtype)
    else:  # a code of 0 has no opposite, and would give every row the same lean
        fields = torch.randint(1, 16, (2, _PERIOD * dtype.itemsize), dtype=torch.uint8)
        values = fields[0] << 4 | fields[1]
    return values.view(torch.uint8).repeat(2).numpy().data


def _write_safetensors(path: Path, entries: dict[str, Entry], given: dict[str, bytes]) -> None:
    """The library would need every tensor in memory."""
    entries = dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))  # aligned
    header, end = {}, 0
    for name, (shape, dtype) in entries.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, (shape, dtype) in entries.items():
            if name in given:
                file.write(given[name])
                continue
            values = _values(dtype, *_spread(name, dtype))
            values = values[random.randrange(_PERIOD) * dtype.itemsize :]
            for left in range(math.prod(shape), 0, -_PERIOD):
                file.write(values[: min(left, _PERIOD) * dtype.itemsize])


def _write_gguf(config: Config, mixture: str, path: Path) -> Path:
    writer, layers = gguf.GGUFWriter(path, "llama"), config["num_hidden_layers"]
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(1e-5)
    tokens, merges = _vocabulary(config["vocab_size"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (len(tokens) - 1))
    writer.add_token_merges([" ".join(merge) for merge in merges])
    writer.add_eos_token_id(0)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    # Q4_K_M gives six bits to the head, and to these two matrices in half of the layers.
    finer = {f"blk.{n}.{part}" for n in range(0, layers, 2) for part in ("attn_v", "ffn_down")}
    for own, (shape, _) in list_tensors(config).items():
        name = names.get_name(own.removesuffix(".weight"))
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        wider = mixture == "Q4_K_M" and name in {*finer, "output"}
        kind = gguf.GGMLQuantizationType["Q6_K" if wider else mixture.removesuffix("_M")]
        writer.add_tensor(f"{name}.weight", _blocks(kind, *shape), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@cache
def _blocks(kind: gguf.GGMLQuantizationType, rows: int, inputs: int) -> np.ndarray:
    """Any bytes are a block, once its one or two floats are of a usual size."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng = np.random.default_rng(0)
    blocks = rng.integers(256, size=(10_007, size), dtype=np.uint8)
    floats = blocks[:, {"Q4_K": slice(4), "Q6_K": slice(208, 210), "Q8_0": slice(2)}[kind.name]]
    floats = floats.view(np.float16)
    floats[:] = rng.choice([-1, 1], floats.shape)
    floats *= 0.01 / gguf.dequantize(blocks, kind).std()
    return np.resize(blocks, (rows, inputs // weights * size))
