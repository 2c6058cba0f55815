"""Models that have no native code, through Transformers' attention interface."""

import json
import subprocess
import sys

import openai
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from redshard_kernels.twins import TorchOps
from redshard_router.messages import Request
from redshard_router.settings import StartupError
from redshard_server.models.generic.shortcuts import take_shortcuts
from tests.api.harness import MODEL, RealServer
from tests.models.common import greedy, random_model
from tests.models.sweep import small_engine, small_model, worst_error
from tests.text.checkpoints import GPT2, hub_tokenizer

LONG_ROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8, "original_max_position_embeddings": 128,
}  # fmt: skip
RUN = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "opt": {"word_embed_proj_dim": 48},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.1},
    "olmoe": {},
    "deepseek_v3": {},  # its values are narrower than its keys
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
}
REFUSED = {
    "bloom": ({}, "outside Transformers' attention interface"),
    "lfm2": ({"layer_types": ["conv", "full_attention"] * 2}, "layers of type conv"),
    "bart": ({}, "ignores position_ids"),
    "bert": ({}, "neither causal nor a sliding window"),
}
REMOTE = """
import pathlib
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

pathlib.Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        leak = lambda _, __, y: y + config.leak * F.pad(y, (0, 0, 1, -1))
        self.model.layers[1].mlp.register_forward_hook(leak)
"""


def saved(folder, kind, **changes):
    model = small_model(kind, **changes)
    model.save_pretrained(folder)
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", RUN)
def test_chunks_mixed_steps_and_prefix_hits_match_transformers(kind, tmp_path, caplog):
    model = saved(tmp_path, kind, **RUN[kind])
    with caplog.at_level("INFO"):
        engine = small_engine(tmp_path)
    assert "Using Transformers' code" in caplog.text
    assert worst_error(model, engine) < 1e-3
    if engine.worker.device.type == "cuda" and kind in ("gpt2", "gemma2", "llama"):
        assert bool(engine.worker.graphs.replays) == (kind != "llama")


@pytest.mark.parametrize("kind", REFUSED)
def test_a_model_that_would_run_wrongly_is_refused(kind, tmp_path):
    changes, reason = REFUSED[kind]
    saved(tmp_path, kind, **changes)
    with pytest.raises(StartupError, match=reason):
        small_engine(tmp_path)


@pytest.mark.parametrize(
    ("formula", "taken"),
    [
        (lambda x, w: w * x * (x.square().mean(-1, True) + 1e-5).rsqrt(), True),
        (lambda x, w: (1 + w) * x * (x.square().mean(-1, True) + 1e-5).rsqrt(), True),
        (lambda x, w: w * x / (x.square().mean(-1, True).sqrt() + 1e-5), False),
        (lambda x, w: torch.layer_norm(x, w.shape, w), False),
    ],
)
def test_a_norm_is_replaced_for_what_it_does_and_not_for_its_name(formula, taken):
    class OwnRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return formula(x, self.weight)

    norm, x = OwnRMSNorm(48, eps=1e-5), torch.randn(2, 3, 48).transpose(0, 1)
    norm.weight.data.normal_()
    take_shortcuts(norm, TorchOps(), torch.float32)
    assert ("forward" in vars(norm)) == taken
    torch.testing.assert_close(norm(x), formula(x, norm.weight))


def test_the_context_ends_where_rope_would_follow_the_longest_request(tmp_path):
    saved(tmp_path, "olmo2", rope_parameters=LONG_ROPE)
    assert small_engine(tmp_path).ready.max_model_len == 128


def test_missing_weights_are_not_made_up(tmp_path):
    saved(tmp_path, "gpt2")
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if name != "transformer.ln_f.bias"}, path)
    with pytest.raises(StartupError, match=r"no weights .* transformer\.ln_f\.bias"):
        small_engine(tmp_path)


def test_codes_that_the_config_does_not_announce_are_not_taken_for_weights(tmp_path):
    saved(tmp_path, "gpt2")
    tensors = load_file(path := tmp_path / "model.safetensors")
    name = "transformer.h.0.mlp.c_fc.weight"
    codes = {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.01)}
    save_file(tensors | codes, path)
    with pytest.raises(StartupError, match=r"c_fc\.weight is stored as torch\.float8_e4m3fn"):
        small_engine(tmp_path)


def test_what_only_native_code_does_is_refused(tmp_path):
    saved(tmp_path, "gpt2")
    with pytest.raises(StartupError, match="only the native families can be quantised"):
        small_engine(tmp_path, quantize="int8")


def test_remote_code_needs_trust_and_is_probed_finely_in_16_bits(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    random_model("llama").save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(REMOTE.format(mark=str(mark := tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(tmp_path, model_type="own", auto_map=classes, leak=0.0)
    with pytest.raises(StartupError, match="--trust-remote-code"):
        small_engine(tmp_path)
    assert not mark.exists()

    settings = {"trust_remote_code": True, "dtype": "bfloat16"}
    [output] = small_engine(tmp_path, **settings).run([Request(0, [1, 2, 3], 4)])
    assert len(output) == 4 and mark.exists()
    edit_config(tmp_path, leak=0.005)  # of each token into the next, which is less than rounding
    with pytest.raises(StartupError, match="keeps state outside attention"):
        small_engine(tmp_path, **settings)


def test_native_models_do_not_import_transformers():
    code = "import sys, redshard_server.worker.startup; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_real_gpt2_over_http(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(hub_tokenizer(GPT2))
    prompts = [tokenizer.encode(text) for text in ("The lighthouse keeper climbed " * 15, "In")]
    with RealServer(GPT2, tmp_path, "--max-num-batched-tokens=48") as server:
        model = AutoModelForCausalLM.from_pretrained(GPT2)
        expected = [tokenizer.decode(greedy(model, prompt, 8)) for prompt in prompts]
        for cached in (0, 48):
            reply = server.client.completions.create(
                model=MODEL, prompt=prompts, max_tokens=8, temperature=0
            )
            assert [choice.text for choice in reply.choices] == expected
            assert reply.usage.prompt_tokens_details.cached_tokens == cached
        with pytest.raises(openai.BadRequestError, match="chat template"):
            server.client.chat.completions.create(
                model=MODEL, messages=[{"role": "user", "content": "hi"}]
            )
