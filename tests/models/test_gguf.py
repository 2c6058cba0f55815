"""GGUF files against gguf's own dequantiser, and the models and tokenizers that they came from."""

import os
import shutil
import struct
import subprocess
import sys

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from redshard_kernels.quantised import Quantised
from redshard_router.settings import Settings, StartupError
from redshard_router.text.chat_template import load_chat_template
from redshard_router.text.defaults import load_defaults
from redshard_router.text.tokenizer import Tokenizer
from redshard_server.hub import resolve
from redshard_server.models.gguf.blocks import DECODERS
from tests.api.harness import MODEL, RealServer
from tests.models.common import greedy, random_model
from tests.models.gguf_files import random_blocks, take_weights, write_gguf
from tests.models.sweep import small_engine, worst_error
from tests.text.checkpoints import SMOLLM, hub_tokenizer, write_sentencepiece

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
FAMILIES = {
    "llama": {},
    "llama-biased": {},
    "qwen2": {"use_sliding_window": False},
    "qwen3-yarn": {},
    "phi3": {},
    "gemma3": {"num_hidden_layers": 6, "layer_types": None, "query_pre_attn_scalar": 32},
    "mixtral": {"head_dim": 16},
    "qwen3-moe": {"mlp_only_layers": [], "norm_topk_prob": True},
}
TEXTS = [
    "the 12345 cats' x2  \n\n\t  he'll don't",
    "  naïve 日本語 🦙 <|im_start|>user\n<|im_end|> ",
    "x = [1,2.50] #!?\r\n",
]


@pytest.mark.parametrize("kind", DECODERS, ids=lambda kind: kind.name)
def test_blocks_keep_exactly_their_values(kind):
    data, (scheme, decode) = random_blocks(kind, (5, 768)), DECODERS[kind]
    block = decode(torch.from_numpy(data).to(DEVICE).view(-1, gguf.GGML_QUANT_SIZES[kind][1]))
    held = Quantised.empty(scheme, 5, 768, DEVICE)
    held.write(*(part.reshape(5, -1) for part in block if part is not None))
    assert torch.equal(held.dequantise().cpu(), torch.from_numpy(gguf.dequantize(data, kind)))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_architecture_matches_its_original(family, tmp_path):
    model = random_model(family, **FAMILIES[family])
    assert worst_error(model, small_engine(write_gguf(tmp_path / "m.gguf", model))) < 1e-3


def check_quantised(model, path):
    """Returns the types in the file."""
    kinds, engine = take_weights(model, path), small_engine(path, dtype="float32")
    assert worst_error(model, engine) < 2e-3
    floats = sum(weight.nbytes for weight in model.parameters())
    assert engine.worker.model.weight_bytes < 0.4 * floats
    return kinds


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_mixed_types_stay_quantised(family, tmp_path):
    def kind(name):
        return Kind.Q6_K if "attn_v" in name or "down" in name else Kind.Q4_K

    model = random_model(family, head_dim=64, **WIDE)
    check_quantised(model, write_gguf(tmp_path / "m.gguf", model, kind=kind))


@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="needs llama.cpp")
@pytest.mark.parametrize(
    ("recipe", "width", "kinds"),
    [("Q4_K_M", 256, {"Q4_K", "Q6_K"}), ("Q4_K_M", 96, {"Q5_0", "Q8_0"})],
)
def test_what_llama_quantize_writes(recipe, width, kinds, tmp_path):
    model = random_model("llama", **WIDE | {"intermediate_size": width})
    plain = write_gguf(tmp_path / "plain.gguf", model, write_sentencepiece(tmp_path))
    subprocess.run(["llama-quantize", plain, path := tmp_path / "m.gguf", recipe, "1"], check=True)
    assert kinds <= check_quantised(model, path)


def test_a_split_model_is_found_by_its_folder_its_tag_or_any_part(tmp_path):
    write_gguf(tmp_path / "m-F32.gguf", model := random_model("llama"), split_max_tensors=12)
    first, second = sorted(tmp_path.iterdir())
    for name in (tmp_path, f"{tmp_path}:f32", second):
        assert resolve(Settings(model=str(name))) == first
    assert worst_error(model, small_engine(first)) < 1e-3
    second.unlink()
    with pytest.raises(StartupError, match=f"cannot read {second}"):
        small_engine(first)


@pytest.mark.parametrize("original", ["smollm", "sentencepiece"])
def test_the_tokenizer_is_the_original(original, tmp_path):
    folder = hub_tokenizer(SMOLLM)
    if original == "sentencepiece":
        folder = write_sentencepiece(tmp_path, tokenizer_class=None, chat_template="{{bos_token}}")
    theirs = Tokenizer(folder)
    model = random_model("llama", vocab_size=theirs.size + 7, hidden_size=16)
    path = write_gguf(tmp_path / "m.gguf", model, folder, fields={"general.sampling.temp": 0.5})
    ours = Tokenizer(path)
    assert (ours.size, ours.special_ids) == (theirs.size, theirs.special_ids)
    for text in TEXTS:
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == theirs.encode(text, add_special_tokens=True)
        assert ours.decode(ids) == theirs.decode(ids)
        assert [ours.token_bytes[t] for t in ids] == [theirs.token_bytes[t] for t in ids]
    chat = [{"role": "user", "content": "hi"}]
    prompts = (load_chat_template(*of).render(chat) for of in [(path, ours), (folder, theirs)])
    assert len(set(prompts)) == 1
    defaults = load_defaults(path, ours)
    assert theirs.named_id("eos_token") in defaults.eos_token_id and defaults.temperature == 0.5


def retype(data, kind):
    at = data.index(b"token_embd.weight") + len(b"token_embd.weight") + 4 + 16
    return data[:at] + struct.pack("<I", kind) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-100], "damaged or incomplete: it ends before output.weight"),
        (lambda data: data[:200], "damaged or incomplete: its header"),
        (lambda data: data[:6], "damaged or incomplete: its header"),
        (lambda data: b"", "is not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: retype(data, Kind.IQ2_XS), "has type IQ2_XS, which is not supported"),
        (lambda data: retype(data, 999), "has type 999"),
        (lambda data: data.replace(b"llama", b"mamba"), "architecture 'mamba' is not supported"),
        (lambda data: data.replace(b"block_count", b"brick_count"), "lacks llama.block_count"),
        (lambda data: data.replace(b"rope_freqs", b"rope_extra"), "no place for rope_extra"),
    ],
)
def test_a_bad_file_gets_one_line(damage, cause, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", random_model("llama"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StartupError, match=cause):
        small_engine(path)


def test_a_file_serves_alone_and_nothing_is_written_beside_it(tmp_path):
    (folder := tmp_path / "model").mkdir()
    template = "{{ bos_token }}{{ messages[0].content }}"
    source = write_sentencepiece(tmp_path, tokenizer_class=None, chat_template=template)
    model = random_model("llama", vocab_size=Tokenizer(source).size)
    path = write_gguf(folder / "m.gguf", model, source)
    with RealServer(folder, tmp_path) as server:

        def ask(**extra):
            return server.client.chat.completions.create(
                model=MODEL, messages=[{"role": "user", "content": "the x"}], max_tokens=8,
                temperature=0, extra_body=extra,
            ).choices[0]  # fmt: skip

        prompt = Tokenizer(source).encode("the x", add_special_tokens=True)
        assert ask(return_token_ids=True, ignore_eos=True).token_ids == greedy(model, prompt, 8)
        assert ask(structured_outputs={"choice": ["ab", "cd"]}).message.content in ("ab", "cd")
    assert os.listdir(folder) == ["m.gguf"]
    code = "import sys, pathlib, redshard_router.text.tokenizer as t, redshard_server.hub;"
    code += "t.Tokenizer(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, path], check=True)
