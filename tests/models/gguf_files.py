"""Writes a Transformers model as GGUF, by llama.cpp's conventions and with gguf's own names."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}


def architecture(model):
    return _ARCHITECTURES.get(kind := model.config.model_type, kind)


def views(model):
    """The file's name for each parameter, and a view of it in the file's order."""
    config, name = model.config, architecture(model)
    [known] = [key for key, value in gguf.MODEL_ARCH_NAMES.items() if value == name]
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    for own, weight in model.named_parameters():
        pieces = {own: weight.data}
        if own.endswith("experts.gate_up_proj"):
            halves = (own.replace("gate_up", half) for half in ("gate", "up"))
            pieces = dict(zip(halves, weight.data.chunk(2, dim=1), strict=True))
        for own, piece in pieces.items():
            shape = piece.shape
            if name == "llama" and ("q_proj" in own or "k_proj" in own):
                piece = piece.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            own += ".weight" * ("experts" in own)
            yield names.get_name(own, try_suffixes=(".weight", ".bias")), piece, shape


def write_gguf(path, model, tokenizer=None, kind=None, fields=(), **options):
    """`kind` gives a matrix's block type by its name. Such a matrix gets random blocks."""
    writer = gguf.GGUFWriter(path, architecture(model), **options)
    _describe(writer, model)
    if tokenizer:
        add_tokenizer(writer, tokenizer, model.config.vocab_size)
    for key, value in dict(fields).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, view, shape in views(model):
        values = view.reshape(shape).contiguous().numpy()
        if kind and len(shape) > 1:
            writer.add_tensor(name, random_blocks(kind(name), shape), raw_dtype=kind(name))
        else:
            writer.add_tensor(name, values + (writer.arch == "gemma3" and "norm" in name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, shape):
    """Any bytes are a block. These are those whose weights are of a usual size."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rng, count = np.random.default_rng(0), np.prod(shape) // weights
    blocks = rng.integers(256, size=(count, size), dtype=np.uint8)
    at = {Kind.Q2_K: 80, Kind.Q3_K: 108, Kind.Q6_K: 208}.get(kind, 0)
    floats = blocks[:, at : at + 2 + 2 * (kind.name in "Q4_1 Q5_1 Q2_K Q4_K Q5_K")].view(np.float16)
    floats[:] = rng.choice([-1, 1], floats.shape) * rng.uniform(0.5, 1, floats.shape)
    floats *= 0.05 / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*shape[:-1], -1)


def take_weights(model, path):
    """Gives the model the file's matrices, by gguf's own reader and dequantiser."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, view, shape in views(model):
        if len(shape) > 1:
            values = gguf.dequantize(stored[name].data, stored[name].tensor_type)
            view.copy_(torch.tensor(values).view(view.shape))
    return {tensor.tensor_type.name for tensor in stored.values()}


def _describe(writer, model):
    config = model.config
    size = model.model.layers[0].self_attn.head_dim
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    if writer.arch in ("gemma3", "phi3"):
        writer.add_sliding_window(config.sliding_window)
    if writer.arch == "gemma3":
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if writer.arch == "qwen3moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())


def add_tokenizer(writer, folder, size):
    """SmolLM2's, or one like Llama 2's."""
    source = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(source["model"]["vocab"], key=source["model"]["vocab"].get)
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for added in source["added_tokens"]:
        kinds[added["id"]] = gguf.TokenType.CONTROL
    if pieces := source["model"]["byte_fallback"]:
        kinds[0], kinds[3:259] = gguf.TokenType.UNKNOWN, [gguf.TokenType.BYTE] * 256
        writer.add_token_scores([-float(token) for token in range(size)])
    else:
        writer.add_tokenizer_pre("smollm")
    padding = range(len(tokens), size)
    writer.add_tokenizer_model("llama" if pieces else "gpt2")
    writer.add_token_list(tokens + [f"[PAD{token}]" for token in padding])
    writer.add_token_types(kinds + [gguf.TokenType.UNUSED for _ in padding])
    gguf.SpecialVocab(folder, load_merges=not pieces).add_to_gguf(writer, quiet=True)
