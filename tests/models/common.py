"""Small random checkpoints, Transformers as the reference, and the engine without HTTP."""

from collections import defaultdict
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from redshard_router.engine.grammars import Grammars
from redshard_router.engine.loop import StepLoop
from redshard_router.engine.scheduler import Scheduler
from redshard_router.messages import Start
from redshard_router.settings import Settings
from redshard_router.text.vocabulary import grammar_vocabulary
from redshard_server.worker.startup import start_worker

VOCAB = 300
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
FAMILIES = {
    "llama": {"model_type": "llama", "rope_parameters": LLAMA3},
    "llama-biased": {
        "model_type": "llama", "attention_bias": True, "mlp_bias": True,
        "tie_word_embeddings": True, "num_key_value_heads": 4,
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 40, "head_dim": 32},
    "qwen2": {
        "model_type": "qwen2", "use_sliding_window": True, "sliding_window": 24,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
    "qwen3-yarn": {
        "model_type": "qwen3", "head_dim": 32, "max_position_embeddings": 128,
        "rope_parameters": YARN | {"original_max_position_embeddings": 128},
    },
    "mistral-nemo": {"model_type": "mistral", "sliding_window": None, "head_dim": 8},
    "phi3": {
        "model_type": "phi3", "sliding_window": 47, "pad_token_id": None, "eos_token_id": 2,
        "partial_rotary_factor": 0.75,
    },
    "gemma3": {
        "model_type": "gemma3_text", "head_dim": 32, "sliding_window": 24,
        "query_pre_attn_scalar": 20, "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
        },
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4},
    "qwen3-moe": {
        "model_type": "qwen3_moe", "head_dim": 32, "num_experts": 6, "num_experts_per_tok": 3,
        "moe_intermediate_size": 32, "mlp_only_layers": [0],
    },
    "gpt-oss": {
        "model_type": "gpt_oss", "head_dim": 16, "sliding_window": 24, "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False, "original_max_position_embeddings": 128},
    },
}  # fmt: skip


def random_model(family, **changes):
    sizes = {
        "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512,
    }  # fmt: skip
    torch.manual_seed(0)
    config = AutoConfig.for_model(**sizes | FAMILIES[family] | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, weight in model.named_parameters():  # biases and gains start as 0 and 1
        weight.data.normal_(1 if "norm" in name else 0, 0.2)
    return model


def greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    model.generation_config.eos_token_id = None
    out = model.generate(ids, attention_mask=ids >= 0, max_new_tokens=count, do_sample=False)
    return out[0, len(prompt) :].tolist()


class Engine:
    def __init__(self, folder, tokenizer_size=2**30, draft=None, **settings):
        settings = Settings(
            model="test", **{"kv_cache_tokens": 4096, "speculate": None if draft else 0} | settings
        )
        self.worker, self.capacity, self.ready = start_worker(
            Start(settings, str(folder), tokenizer_size, draft_folder=draft and str(draft))
        )
        self.loop = StepLoop(
            Scheduler(self.capacity, Grammars(partial(grammar_vocabulary, folder))), self.worker
        )

    def run(self, requests):
        """Each request's tokens. `updates` keeps what the engine reported."""
        for request in requests:
            self.loop.scheduler.add(request)
        output, self.updates = defaultdict(list), []
        while not self.loop.idle:
            self.updates.append(update := self.loop.step())
            for request_id, token in zip(update.ids, update.tokens, strict=True):
                output[request_id].append(token)
        return [output[request.id] for request in requests]

    @property
    def kinds(self):
        return [update.step[0] for update in self.updates if update.step]

    @property
    def cached(self):
        return [started.cached_tokens for update in self.updates for started in update.started]

    @property
    def preemptions(self):
        return sum(update.preemptions for update in self.updates)
