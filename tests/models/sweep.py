"""Every causal LM in Transformers, shrunk and random, either matches it or is refused.

python -m tests.models.sweep [MODEL_TYPE ...]
"""

import os
import random
import sys
import tempfile
from collections import Counter

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from redshard_router.messages import Request
from redshard_router.settings import StartupError
from tests.models.common import VOCAB, Engine

NEW = 6
_SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    512: "max_position_embeddings n_positions max_seq_len",
    96: "intermediate_size ffn_dim ffn_hidden_size n_inner d_ff decoder_ffn_dim dff "
    "intermediate_size_mlp dense_intermediate_size",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size emb_dim",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size q_lora_rank kv_lora_rank global_head_dim",
    24: "sliding_window attention_chunk_size",
    16: "head_dim kv_channels qk_nope_head_dim v_head_dim hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head "
    "n_heads num_heads decoder_attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace n_shared_experts bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
)
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def shrunk(config):
    """The arguments for a small config of the same kind."""
    stated = {name for name, value in vars(config).items() if value is not None or name in _NEEDED}
    fields = {name: size for name, size in SIZES.items() if name in stated}
    if "kv_lora_rank" in fields:
        fields |= {"num_key_value_heads": 4, "head_dim": 8}
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            fields[name] = shrunk(value) | {"model_type": value.model_type}
    return fields


def small_model(kind, **changes):
    config = AutoConfig.for_model(kind, **shrunk(AutoConfig.for_model(kind)) | changes)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    assert size < 3e7, "it is still large"
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    for weight in model.parameters():  # as they start, attention hardly matters
        weight.data += torch.randn_like(weight) * 0.1
    return model.eval()


@torch.no_grad()
def worst_error(model, engine):
    """In any log-probability, over long and short prompts together, and then from the cache."""
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 200), k=length) for length in (3, 90, 1, 30)]
    worst = 0.0
    for batch in (prompts, [prompts[1][:70] + prompts[3]]):
        requests = [Request(n, prompt, NEW, logprobs=5) for n, prompt in enumerate(batch)]
        outputs = engine.run(requests)
        if batch is prompts:
            assert "mixed" in engine.kinds
        elif not engine.worker.model.state_floats:  # which is kept at fewer places than keys are
            assert engine.cached == [64]
        scores = {request.id: [] for request in requests}
        for update in engine.updates:
            for request_id, score in zip(update.ids, update.scores, strict=True):
                scores[request_id].append(score)
        for request, output in zip(requests, outputs, strict=True):
            ids = torch.tensor([request.prompt + output[:-1]])
            rows = model(input_ids=ids, use_cache=False).logits[0, -NEW:].log_softmax(1)
            ours = torch.tensor([score.top_logprobs for score in scores[request.id]])
            chosen = torch.tensor([score.top_ids for score in scores[request.id]])
            chosen[:, 0] = torch.tensor(output)
            for expected in (rows.gather(1, chosen), rows.topk(5).values):
                worst = max(worst, float((ours - expected).abs().nan_to_num(1e9).max()))
    return worst


def small_engine(folder, **settings):
    return Engine(folder, max_num_batched_tokens=48, max_num_seqs=8, **settings)


def verdict(kind):
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = small_model(kind)
            model(input_ids=torch.ones(1, 5, dtype=torch.long), use_cache=False)
            model.save_pretrained(folder)
        except Exception as error:
            return "unbuilt", repr(error)[:100]
        try:
            engine = small_engine(folder)
        except StartupError as error:
            return "refused", str(error).partition("Transformers: ")[2] or str(error)
        error = worst_error(model, engine)
        return "matches" if error < 1e-3 else "WRONG", f"{error:.1g}"


if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for kind in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            outcome, detail = verdict(kind)
        except Exception as error:
            outcome, detail = "WRONG", repr(error)[:200]
        counts[outcome] += 1
        print(f"{kind:28}{outcome:9}{detail}", flush=True)
    print(dict(counts))
    sys.exit("WRONG" in counts)
